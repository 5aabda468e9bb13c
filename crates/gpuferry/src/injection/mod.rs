//! Fails each backend call in turn, and panics in each of a user's closures in turn.

mod faulty;
mod programs;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use self::faulty::{Fault, Faulty};
use self::programs::{PROGRAMS, Program};
use crate::backend::callback;
use crate::{Device, Error, Result};

/// Polls may be countless, and the link's measurement makes hundreds of calls that are all alike.
const MOST_OF_ONE_CALL: usize = 40;

fn open(backend: &Arc<Faulty>, name: &str) -> Result<Device> {
    let budget = if name == "sliced" { 64 << 20 } else { 4 << 20 };
    Device::builder().workers(2).pinned_budget(budget).assemble(backend.clone())
}

/// After a failure that has passed, the program works, and the device is as it was when new.
fn assert_recovers(device: &Device, program: Program, case: &str) {
    program(device, &|| ())
        .and_then(|()| device.synchronize())
        .unwrap_or_else(|error| panic!("{case}: {error}"));
    device.trim().unwrap();
    let stats = device.memory_stats();
    let held = [stats.device_in_use, stats.pinned_in_use, stats.pinned_idle, stats.staging_pinned];
    assert_eq!(held, [0; 4], "{case}");
}

fn assert_nothing_is_left(backend: &Faulty, case: &str) {
    callback::catch_up();
    assert!(backend.race().is_none(), "{case}: {:?}", backend.race());
    assert_eq!(backend.held.load(Ordering::Relaxed), 0, "{case}");
}

fn inject(fault: Fault) {
    let mut failures = 0;
    for (name, program) in PROGRAMS {
        let clean = Faulty::new();
        program(&open(&clean, name).unwrap(), &|| ()).unwrap();
        let calls = clean.calls.lock().clone();
        for (call, count) in calls {
            // The last ones are spread over the rest.
            let places = (0..count.min(MOST_OF_ONE_CALL))
                .chain((MOST_OF_ONE_CALL..count).step_by(count / 10 + 1));
            failures += places.filter(|&place| fails(name, program, (call, place, fault))).count();
        }
    }
    assert!(failures > 400, "{failures}");
}

fn fails(name: &str, program: Program, plan: faulty::Plan) -> bool {
    let (backend, case) = (Faulty::new(), format!("{name}, {plan:?}"));
    *backend.plan.lock() = Some(plan);
    let device = open(&backend, name);
    let outcome = device.clone().and_then(|device| program(&device, &|| ()));
    // The device keeps what is handed over.
    assert!(
        ["handed over", "abandoned"].contains(&name) || backend.host_memory_is_free(),
        "{case}"
    );
    match (&outcome, plan.2) {
        (Ok(()), _) | (Err(Error::DeviceLost { .. }), Fault::Lost) => {}
        (
            Err(
                Error::Driver { .. }
                | Error::OutOfDeviceMemory { .. }
                | Error::PinningRefused { .. },
            ),
            Fault::Passing,
        ) => {}
        (Err(other), _) => panic!("{case}: {other}"),
    }
    let has_struck = backend.plan.lock().take().is_none();
    match device {
        Ok(device) if plan.2 == Fault::Lost && has_struck => {
            assert!(matches!(program(&device, &|| ()), Err(Error::DeviceLost { .. })), "{case}");
        }
        Ok(device) => assert_recovers(&device, program, &case),
        Err(_) => {}
    }
    assert_nothing_is_left(&backend, &case);
    outcome.is_err()
}

#[test]
fn a_passing_failure_of_any_call_is_survived() {
    inject(Fault::Passing);
}

#[test]
fn a_device_that_is_lost_at_any_call_says_so() {
    inject(Fault::Lost);
}

#[test]
fn a_panic_in_any_closure_leaves_the_device_whole() {
    let mut panics = 0;
    for (name, program) in PROGRAMS {
        for place in 0.. {
            let (backend, case, steps) = (Faulty::new(), format!("{name}, {place}"), Cell::new(0));
            let device = open(&backend, name).unwrap();
            let step = || {
                if steps.replace(steps.get() + 1) == place {
                    resume_unwind(Box::new(()));
                }
            };
            if catch_unwind(AssertUnwindSafe(|| program(&device, &step).unwrap())).is_ok() {
                break;
            }
            assert!(steps.get() == place + 1 && backend.host_memory_is_free(), "{case}");
            assert_recovers(&device, program, &case);
            drop(device);
            assert_nothing_is_left(&backend, &case);
            panics += 1;
        }
    }
    assert_eq!(panics, 24);
}
