//! Staging under limits that only a made-up device can impose.

use crate::backend::cpu;
use crate::made_up::{MIB, device, random};
use crate::{Error, Pipeline, Route};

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
