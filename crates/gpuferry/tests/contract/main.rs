//! The promises that hold on every device. Each case runs as `cpu::…` and as `cuda::…`; the second
//! shows as ignored where there is no GPU, unless `GPUFERRY_DEVICE` names one. Those about order
//! also run as `checked::…`, on a CPU device that shuffles its work and checks for races.

#[cfg(feature = "ndarray")]
mod arrays;
mod batches;
mod callbacks;
mod checkpoint_files;
mod conversions;
mod copies;
mod exact_casts;
mod faults;
mod foreign;
mod futures;
mod handover;
mod indexed_rows;
mod kernels;
mod layouts;
mod memory;
mod model_files;
mod models;
mod modules;
mod ordering;
mod pipelines;
mod placement;
mod priorities;
mod process;
mod processor;
mod programs;
mod races;
mod raw;
mod registration;
mod rig;
mod saved_model;
mod saves;
mod shaped_order;
mod shaped_pipelines;
mod soak;
mod streams;
mod threads;
mod tracing;

use gpuferry::{Device, DeviceSelector};
use libtest_mimic::{Arguments, Trial};

use crate::rig::Rig;

type Case = (&'static str, fn(&Rig) -> gpuferry::Result<()>);

/// Lists a module's cases as `CASES`. One that is left out is dead code, which fails Clippy.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((stringify!($case), $case)),*];
    };
}
pub(crate) use cases;

fn main() {
    let (gpu, has_gpu) = match DeviceSelector::from_env().unwrap() {
        named @ DeviceSelector::Cuda(_) => (named, true),
        DeviceSelector::Cpu => (DeviceSelector::Cuda(0), false),
        _ => (DeviceSelector::Cuda(0), Device::cuda(0).is_ok()),
    };
    let about_order = [
        ("batches", batches::CASES),
        ("callbacks", callbacks::CASES),
        ("futures", futures::CASES),
        ("handover", handover::CASES),
        ("indexed_rows", indexed_rows::CASES),
        ("models", models::CASES),
        ("ordering", ordering::CASES),
        ("pipelines", pipelines::CASES),
        ("priorities", priorities::CASES),
        ("raw", raw::CASES),
        ("saves", saves::CASES),
        ("shaped_order", shaped_order::CASES),
        ("shaped_pipelines", shaped_pipelines::CASES),
        ("streams", streams::CASES),
        ("tracing", tracing::CASES),
    ];
    let others = [
        #[cfg(feature = "ndarray")]
        ("arrays", arrays::CASES),
        ("checkpoint_files", checkpoint_files::CASES),
        ("conversions", conversions::CASES),
        ("copies", copies::CASES),
        ("faults", faults::CASES),
        ("kernels", kernels::CASES),
        ("layouts", layouts::CASES),
        ("model_files", model_files::CASES),
        ("memory", memory::CASES),
        ("process", process::CASES),
        ("programs", programs::CASES),
        ("registration", registration::CASES),
        ("soak", soak::CASES),
    ];
    let gpu_only = [("foreign", foreign::CASES), ("modules", modules::CASES)];
    let with_order = |own: &[_]| [&about_order[..], own].concat();
    let has_workers = Device::cpu().unwrap().workers() > 1;
    let devices = [
        ("cpu", DeviceSelector::Cpu, true, with_order(&others)),
        ("cpu", DeviceSelector::Cpu, has_workers, vec![("threads", threads::CASES)]),
        ("checked", DeviceSelector::Cpu, true, with_order(&[("races", races::CASES)])),
        ("cuda", gpu, has_gpu, with_order(&[&others[..], &gpu_only].concat())),
    ];

    let mut trials = processor::trials();
    for (device, selector, present, modules) in devices {
        for (module, cases) in modules {
            for (seed, &(case, run)) in (1..).zip(cases) {
                let name = format!("{device}::{module}::{case}");
                let builder =
                    if device == "checked" { rig::checked(seed) } else { Device::builder() };

                let trial = Trial::test(name.clone(), move || {
                    Ok(run(&Rig::new(builder, selector, name)?)?)
                });
                trials.push(trial.with_ignored_flag(!present));
            }
        }
    }
    let mut arguments = Arguments::from_args();
    // Most cases sleep more than they work.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(cores.max(4));
    if has_gpu {
        // Unpinning and loading code wait for the whole GPU, and so for another case's stall.
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, trials).exit();
}
