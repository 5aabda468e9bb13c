//! Staging under limits that only a made-up device can impose.

use std::sync::Arc;

use super::job::{Client, RunningJob};
use crate::backend::cpu;
use crate::made_up::{MIB, device, random};
use crate::memory::PinnedBudget;
use crate::{Device, Error, Pipeline, Route};

#[test]
fn refused_pinning_is_reported_and_costs_no_bytes() {
    let values = random(70 * MIB + 1);
    for (pin_limit, workers) in [(16 * MIB, 2), (0, 2), (0, 1)] {
        let device = device(cpu::describe(), pin_limit, workers);
        let (stream, mut buffer) = (device.stream().unwrap(), device.zeros(values.len()).unwrap());
        let report = stream.copy(&values, &mut buffer).unwrap();
        assert_eq!((report.route, report.pinning_refused), (Route::Staged, true));
        assert!(stream.download(&buffer).unwrap() == values);

        let mut kept = values.clone();
        let summary = Pipeline::new(&device)
            .in_place(&mut kept)
            .chunk_rows(32 * MIB)
            .run(|_| Ok(()))
            .unwrap();
        assert!(summary.pinning_refused && kept == values);
        let stats = device.memory_stats();
        assert!(stats.staging_refusals > 0 && stats.staging_pinned <= pin_limit);
        assert!(matches!(device.pinned_zeros::<u8>(17 * MIB), Err(Error::PinningRefused { .. })));
    }
}

#[test]
fn idle_pinned_memory_gives_way_to_the_systems_limit() {
    let device = device(cpu::describe(), 10 * MIB, 1);
    drop(device.pinned_zeros::<u8>(8 * MIB).unwrap());
    assert_eq!(device.pinned_zeros::<u8>(4 * MIB).unwrap().len(), 4 * MIB);
}

#[test]
fn devices_that_share_a_budget_keep_to_it_together() {
    let budget = super::pinned_budget(64 * MIB);
    let (devices, values) = ([(); 2].map(|()| sharing(&budget)), random(9 * MIB));
    let first = devices[0].pinned_zeros::<u8>(20 * MIB).unwrap();
    let refused = devices[1].pinned_zeros::<u8>(20 * MIB);
    assert!(matches!(refused, Err(Error::PinnedBudgetExceeded { .. })));
    // The other device's idle block has to give way.
    drop(first);
    let _second = devices[1].pinned_zeros::<u8>(20 * MIB).unwrap();
    for stream in devices.iter().map(|device| device.stream().unwrap()) {
        assert!(stream.download(&stream.upload(&values).unwrap()).unwrap() == values);
    }
    let stats = devices.each_ref().map(Device::memory_stats);
    let pinned =
        stats.iter().map(|each| each.pinned_in_use + each.pinned_idle + each.staging_pinned);
    assert!(stats[0].pinned_idle == 0 && pinned.sum::<usize>() <= 64 * MIB);
}

#[test]
fn each_device_on_a_budget_has_room_for_its_slots() {
    let (budget, values) = (super::pinned_budget(1024 * MIB), random(9 * MIB));
    let devices = [(); 3].map(|()| sharing(&budget));
    let refused = devices[0].pinned_zeros::<u8>(800 * MIB);
    assert!(
        matches!(refused, Err(Error::PinnedBudgetExceeded { limit, .. }) if limit == 640 * MIB)
    );
    assert!(
        !devices[2]
            .stream()
            .unwrap()
            .copy(&values, &mut devices[2].zeros(9 * MIB).unwrap())
            .unwrap()
            .pinning_refused
    );
}

fn sharing(budget: &Arc<PinnedBudget>) -> Device {
    let backend = Arc::new(cpu::Cpu::new(cpu::describe(), usize::MAX, Default::default()));
    Device::builder().assemble_with_budget(backend, budget.clone()).unwrap()
}

#[test]
fn a_cancelled_job_ends_with_an_error() {
    let job = RunningJob::new(Client::Thread(std::thread::current().id()));
    let status = job.status.clone();
    status.stop();
    drop(job);
    assert!(status.completion.outcome().is_some_and(|outcome| outcome.is_err()));
}
