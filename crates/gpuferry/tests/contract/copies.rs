//! Every route moves exactly the right bytes.

use gpuferry::{Device, Result, Route, RouteChoice};
use proptest::prelude::*;

use crate::rig::{KIB, MIB, Rig, assert_error, assert_same, random, runner};

crate::cases![
    any_range_takes_any_route_and_spares_its_surroundings,
    large_arrays_come_back_whole,
    sizes_around_two_and_four_gibibytes_are_exact,
    the_route_follows_size_and_kind_of_memory,
    nothing_is_a_valid_size,
    unequal_lengths_write_nothing,
    host_to_host_is_refused,
    buffers_of_another_device_are_refused,
    fills_take_values_of_any_size,
    many_threads_copy_at_once,
    a_small_pinned_budget_still_moves_everything,
];

fn any_range_takes_any_route_and_spares_its_surroundings(rig: &Rig) -> Result<()> {
    const GUARD: u8 = 0x5A;
    let choices =
        prop::sample::select(vec![RouteChoice::Auto, RouteChoice::Staged, RouteChoice::Driver]);
    let lengths = (0..24u32, any::<usize>()).prop_map(|(bits, noise)| noise % (1 << bits));
    let cases = (lengths, [0..200usize, 0..200, 0..200], choices, any::<[bool; 2]>(), any::<u64>());
    let checked =
        runner(150).run(&cases, |(len, [from, middle, to], choice, [pinned, scoped], seed)| {
            let stream = rig.device.stream_builder().route(choice).build()?;
            let host = |values: Vec<u8>| -> Result<Box<dyn AsMut<[u8]>>> {
                Ok(if pinned {
                    Box::new(rig.device.pinned_from(&values)?)
                } else {
                    Box::new(values)
                })
            };
            let (mut source, mut result) =
                (host(random(from + len, seed))?, host(vec![GUARD; to + len + 64])?);
            let (source, result) = (&(*source).as_mut()[from..], (*result).as_mut());
            let (mut first, mut second) =
                (rig.device.zeros(middle + len + 64)?, rig.device.zeros(len)?);
            stream.fill(&mut first, GUARD)?;

            let destination = &mut result[to..to + len];
            if scoped {
                stream.scope(|s| {
                    s.copy(source, first.slice_mut(middle..middle + len)?)?;
                    s.copy(first.slice(middle..middle + len)?, &mut second)?;
                    s.copy(&second, destination)
                })?;
            } else {
                stream.copy(source, first.slice_mut(middle..middle + len)?)?;
                stream.copy(first.slice(middle..middle + len)?, &mut second)?;
                stream.copy(&second, destination)?;
            }
            let guarded = |before| [&vec![GUARD; before], source, &[GUARD; 64]].concat();
            assert_same(result, &guarded(to));
            assert_same(&stream.download(&first)?, &guarded(middle));
            Ok(())
        });
    checked.unwrap();
    Ok(())
}

fn large_arrays_come_back_whole(rig: &Rig) -> Result<()> {
    let values = random::<u64>(25 * MIB + 3, 1);
    let buffer = rig.stream.upload(&values)?;
    assert_same(&rig.stream.download(&buffer)?, &values);
    let mut existing = vec![0; values.len()];
    rig.stream.copy(&buffer, &mut existing)?;
    assert_same(&existing, &values);
    Ok(())
}

fn sizes_around_two_and_four_gibibytes_are_exact(rig: &Rig) -> Result<()> {
    // The CPU device needs two copies in RAM, so there it takes one size, and only on a large host.
    let sizes: &[usize] = match (rig.on_gpu(), rig.device.info().total_memory >> 30) {
        (true, _) => &[(1 << 31) - 1, (1 << 31) + 1, (1 << 32) - 1, (1 << 32) + 1],
        (false, 16..) => &[(1 << 32) + 1],
        (false, _) => &[(1 << 28) + 1],
    };
    // A prime period, so that bytes which land 2^31 or 2^32 away from their place differ.
    let period = random::<u8>(1_000_003, 2);
    let mut host = vec![0u8; *sizes.last().unwrap()];
    host.chunks_mut(period.len()).for_each(|part| part.copy_from_slice(&period[..part.len()]));
    for &size in sizes {
        let buffer = rig.stream.upload(&host[..size])?;
        host[..size].fill(0);
        rig.stream.copy(&buffer, &mut host[..size])?;
        host.chunks(period.len()).for_each(|part| assert_same(part, &period[..part.len()]));
    }
    Ok(())
}

fn the_route_follows_size_and_kind_of_memory(rig: &Rig) -> Result<()> {
    let (pageable, pinned) = (vec![1u8; 8 * MIB], rig.device.pinned_zeros::<u8>(8 * MIB)?);
    let mut buffer = rig.device.zeros::<u8>(8 * MIB)?;
    for (choice, source, expected) in [
        (RouteChoice::Auto, &pageable[..KIB], Route::Driver),
        (RouteChoice::Auto, &pageable[..], Route::Staged),
        (RouteChoice::Auto, &pinned[7..KIB], Route::Pinned),
        (RouteChoice::Driver, &pageable[..], Route::Driver),
        (RouteChoice::Staged, &pageable[..KIB], Route::Staged),
        (RouteChoice::Staged, &pinned[..], Route::Pinned),
    ] {
        let report = rig
            .device
            .stream_builder()
            .route(choice)
            .build()?
            .copy(source, buffer.slice_mut(..source.len())?)?;
        assert_eq!(
            (report.route, report.bytes, report.pinning_refused),
            (expected, source.len(), false)
        );
    }
    let (front, back) = buffer.split_at_mut(4 * MIB)?;
    assert_eq!(rig.stream.copy(&front, back)?.route, Route::OnDevice);
    Ok(())
}

fn nothing_is_a_valid_size(rig: &Rig) -> Result<()> {
    let (mut buffer, mut pinned) =
        (rig.stream.upload::<f32>(&[])?, rig.device.pinned_zeros::<f32>(0)?);
    rig.stream.fill(&mut buffer, 1.0)?;
    assert_eq!(rig.stream.copy(&rig.device.zeros(0)?, &mut buffer)?.bytes, 0);
    assert_eq!(rig.stream.scope(|s| s.copy(&buffer, &mut pinned))?.bytes, 0);
    assert!(rig.stream.download(&buffer)?.is_empty());

    let mut units = rig.stream.upload(&[(); 5])?;
    rig.stream.fill(&mut units, ())?;
    assert_eq!(rig.stream.download(units.slice(1..)?)?, [(); 4]);
    Ok(())
}

fn unequal_lengths_write_nothing(rig: &Rig) -> Result<()> {
    let mut buffer = rig.stream.upload(&[7u16; 13])?;
    let mut host = [1u16; 21];
    assert_error!(rig.stream.copy(&host, &mut buffer), LengthMismatch, "21", "13");
    assert_error!(rig.stream.scope(|s| s.copy(&buffer, &mut host)), LengthMismatch, "21", "13");
    assert_eq!((host, rig.stream.download(&buffer)?), ([1; 21], vec![7; 13]));
    Ok(())
}

fn host_to_host_is_refused(rig: &Rig) -> Result<()> {
    assert_error!(rig.stream.copy(&[1u8], &mut [0u8]), InvalidArgument, "on the host");
    Ok(())
}

fn buffers_of_another_device_are_refused(rig: &Rig) -> Result<()> {
    let other = Device::cpu()?;
    for len in [4, 4 * MIB] {
        let mut foreign = other.zeros::<u8>(len)?;
        assert_error!(rig.stream.download(&foreign), WrongDevice);
        assert_error!(rig.stream.fill(&mut foreign, 1), WrongDevice);
        // To this device, another's pinned memory is just memory.
        assert_same(
            &rig.stream.download(&rig.stream.upload(&other.pinned_from(&vec![9u8; len])?)?)?,
            &vec![9; len],
        );
    }
    assert_error!(rig.stream.wait_event(&other.stream()?.record()?), WrongDevice);
    Ok(())
}

fn fills_take_values_of_any_size(rig: &Rig) -> Result<()> {
    fn check<T: gpuferry::Pod>(rig: &Rig, value: T) -> Result<()> {
        for (skipped, len) in [(0, 1), (align_of::<T>(), 1000), (8, 100_003)] {
            let bytes = skipped..skipped + len * size_of::<T>();
            let mut buffer = rig.device.zeros::<u8>(bytes.end + 9)?;
            rig.stream.fill(buffer.slice_mut(bytes)?.cast_mut()?, value)?;
            let expected =
                [&vec![0; skipped], &bytemuck::bytes_of(&value).repeat(len), &[0; 9][..]].concat();
            assert_same(&rig.stream.download(&buffer)?, &expected);
        }
        Ok(())
    }
    check(rig, 7u8)?;
    check(rig, 0x0102u16)?;
    check(rig, 1.5f32)?;
    check(rig, -1i64)?;
    check(rig, std::f64::consts::PI)?;
    check(rig, [1u8, 2, 3])?;
    check(rig, [1u8, 2, 3, 4])?;
    check(rig, [1.0f32, 2.0, 3.0])
}

fn many_threads_copy_at_once(rig: &Rig) -> Result<()> {
    let round_trips = |thread: u64| -> Result<()> {
        let stream = rig.device.stream()?;
        let mut sizes = fastrand::Rng::with_seed(thread);
        for round in 0..12 {
            let values = random::<u8>(sizes.usize(..12 * MIB), thread * 100 + round);
            assert_same(&stream.download(&stream.upload(&values)?)?, &values);
            if round == thread {
                rig.device.trim()?;
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|thread| scope.spawn(move || round_trips(thread))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn a_small_pinned_budget_still_moves_everything(rig: &Rig) -> Result<()> {
    let values = random::<u8>(40 * MIB + 1, 3);
    for (budget, refused) in [(16 * MIB, false), (0, true)] {
        let device = rig.open(Device::builder().pinned_budget(budget))?;
        let stream = device.stream()?;
        let mut buffer = device.zeros(values.len())?;
        let report = stream.copy(&values, &mut buffer)?;
        assert_eq!((report.route, report.pinning_refused), (Route::Staged, refused));
        assert_same(&stream.download(&buffer)?, &values);
        assert!(device.memory_stats().staging_pinned <= budget);
    }
    Ok(())
}
