//! The promises that hold on every device. Each case runs as `cpu::…` and as `cuda::…`; the second
//! shows as ignored where there is no GPU, unless `GPUFERRY_DEVICE` names one.

mod copies;
mod faults;
mod foreign;
mod kernels;
mod memory;
mod modules;
mod ordering;
mod pipelines;
mod rig;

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
    let on_both = [
        ("copies", copies::CASES),
        ("faults", faults::CASES),
        ("kernels", kernels::CASES),
        ("memory", memory::CASES),
        ("ordering", ordering::CASES),
        ("pipelines", pipelines::CASES),
    ];
    let gpu_only = [("foreign", foreign::CASES), ("modules", modules::CASES)];

    let mut trials = Vec::new();
    let devices = [("cpu", DeviceSelector::Cpu, true, &[][..]), ("cuda", gpu, has_gpu, &gpu_only)];
    for (device, selector, present, own) in devices {
        for &(module, cases) in on_both.iter().chain(own) {
            for &(case, run) in cases {
                let name = format!("{device}::{module}::{case}");
                let trial = Trial::test(name.clone(), move || Ok(run(&Rig::new(selector, name)?)?));
                trials.push(trial.with_ignored_flag(!present));
            }
        }
    }
    let mut arguments = Arguments::from_args();
    if has_gpu {
        // Unpinning and loading code wait for the whole GPU, and so for another case's stall.
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, trials).exit();
}
