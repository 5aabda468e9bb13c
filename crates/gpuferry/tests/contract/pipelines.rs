//! Pipelines give the unchunked result, within their budget, whatever goes wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpuferry::{AddKernel, CopyKernel, Error, Pipeline, Result, Route, RouteChoice};
use proptest::prelude::*;

use crate::rig::{
    KIB, MIB, Rig, apply_affine, assert_error, assert_same, panic_quietly, random, runner,
};

crate::cases![
    any_cut_of_any_memory_gives_the_whole_result,
    data_larger_than_the_budget_fits,
    operands_differ_in_type_and_row_length,
    outputs_start_as_zeros,
    one_direction_is_enough,
    no_rows_means_no_calls,
    slow_kernels_and_other_streams_are_waited_for,
    later_chunks_are_submitted_while_a_kernel_runs,
    an_error_or_a_panic_leaves_nothing_running,
    an_error_waits_for_work_on_other_streams,
    bad_plans_name_their_numbers,
    bad_requests_to_a_chunk_are_errors,
    pipelines_share_a_device,
];

fn any_cut_of_any_memory_gives_the_whole_result(rig: &Rig) -> Result<()> {
    let add = AddKernel::<u32>::new(&rig.device)?;
    let choices =
        prop::sample::select(vec![RouteChoice::Auto, RouteChoice::Staged, RouteChoice::Driver]);
    let lengths = (0..21u32, any::<usize>()).prop_map(|(bits, noise)| 1 + noise % (1 << bits));
    let cases = (
        lengths,
        prop::option::of(1..40usize),
        prop::option::of(1..6usize),
        any::<[bool; 4]>(),
        choices,
    );
    let checked = runner(100).run(&cases, |(len, cuts, depth, pinned, choice)| {
        let host = |index: usize| -> Result<Box<dyn AsMut<[u32]>>> {
            let values = random::<u32>(len + 1, index as u64);
            Ok(if pinned[index] {
                Box::new(rig.device.pinned_from(&values)?)
            } else {
                Box::new(values)
            })
        };
        let mut owners = [host(0)?, host(1)?, host(2)?, host(3)?];
        let [a, b, c, x] = owners.each_mut().map(|owner| (**owner).as_mut());
        let (mut sums, mut changed) = (c.to_vec(), x.to_vec());
        (0..len).for_each(|i| sums[i] = a[i].wrapping_add(b[i]));
        apply_affine(&mut changed[..len], 3, 0);

        let mut pipeline = Pipeline::new(&rig.device)
            .route(choice)
            .input(&a[..len])
            .in_place(&mut x[..len])
            .output(&mut c[..len])
            .input(&b[..len]);
        if let Some(cuts) = cuts {
            pipeline = pipeline.chunk_rows(len.div_ceil(cuts));
        }
        if let Some(depth) = depth {
            pipeline = pipeline.depth(depth);
        }
        let (mut calls, mut rows) = (0, 0);
        let summary = pipeline.run(|chunk| {
            assert_eq!((chunk.index(), chunk.row_offset()), (calls, rows));
            (calls, rows) = (calls + 1, rows + chunk.rows());
            add.launch(chunk)?;
            rig.affine_chunk(chunk)
        })?;
        assert_same(c, &sums);
        assert_same(x, &changed);
        assert_eq!((summary.chunks, summary.rows, rows), (calls, len, len));
        assert_eq!((summary.bytes_uploaded, summary.bytes_downloaded), (12 * len, 8 * len));
        assert_eq!(summary.routes[1] == Route::Pinned, pinned[3]);
        Ok(())
    });
    checked.unwrap();
    Ok(())
}

fn data_larger_than_the_budget_fits(rig: &Rig) -> Result<()> {
    let mut values = random::<u32>(16 * MIB + 5, 1);
    let mut expected = values.clone();
    apply_affine(&mut expected, 3, 0);
    let summary =
        Pipeline::new(&rig.device).in_place(&mut values).device_budget(MIB).run(|chunk| {
            assert!(rig.device.memory_stats().device_in_use <= MIB);
            rig.affine_chunk(chunk)
        })?;
    assert_same(&values, &expected);
    assert!(summary.device_bytes <= MIB && summary.depth >= 3, "{summary:?}");
    assert_eq!(summary.routes, [Route::Staged]);
    Ok(())
}

fn operands_differ_in_type_and_row_length(rig: &Rig) -> Result<()> {
    let (copy, bytes, mut triples) =
        (CopyKernel::new(&rig.device)?, random::<u8>(1001 * 6, 2), vec![[0u16; 3]; 1001]);
    let mut words = vec![0u32; 1001 * 5];
    let pipeline = Pipeline::new(&rig.device)
        .input(&bytes)
        .output(&mut triples)
        .in_place(&mut words)
        .rows(1001);
    let summary = pipeline
        .chunk_rows(100)
        .run(|chunk| copy.launch(chunk).and_then(|()| rig.affine_chunk(chunk)))?;
    assert_same(bytemuck::cast_slice(&triples), &bytes);
    assert_same(&words, &(0..1001 * 5).collect::<Vec<_>>());
    assert_eq!((summary.chunks, summary.chunk_rows), (11, 100));
    Ok(())
}

fn outputs_start_as_zeros(rig: &Rig) -> Result<()> {
    let mut output = [9u8; 6];
    Pipeline::new(&rig.device).output(&mut output).chunk_rows(2).depth(1).run(
        |chunk| match chunk.index() {
            1 => chunk.stream().fill(chunk.output(0)?, 5u8),
            _ => Ok(()),
        },
    )?;
    assert_eq!(output, [0, 0, 5, 5, 0, 0]);
    Ok(())
}

fn one_direction_is_enough(rig: &Rig) -> Result<()> {
    let values = random::<u8>(9 * MIB, 3);
    let mut gathered = rig.device.zeros::<u8>(values.len())?;
    Pipeline::new(&rig.device).input(&values).run(|chunk| {
        let part = gathered.slice_mut(chunk.row_offset()..chunk.row_offset() + chunk.rows())?;
        chunk.stream().scope(|s| s.copy(chunk.input(0)?, part)).map(drop)
    })?;
    assert_same(&rig.stream.download(&gathered)?, &values);
    Ok(())
}

fn no_rows_means_no_calls(rig: &Rig) -> Result<()> {
    let summary = Pipeline::new(&rig.device)
        .input::<f32>(&[])
        .output::<u8>(&mut [])
        .run(|_| panic!("there is no chunk"))?;
    assert_eq!((summary.chunks, summary.device_bytes), (0, 0));
    let summary = Pipeline::new(&rig.device)
        .input::<f32>(&[])
        .rows(3)
        .run(|chunk| chunk.input::<f32>(0).map(|view| assert!(view.is_empty())))?;
    assert_eq!((summary.rows, summary.chunks), (3, 1));
    Ok(())
}

fn slow_kernels_and_other_streams_are_waited_for(rig: &Rig) -> Result<()> {
    let original = random::<u32>(MIB, 4);
    let mut expected = original.clone();
    apply_affine(&mut expected, 3, 0);
    for values in [&mut original.clone()[..], &mut rig.device.pinned_from(&original)?] {
        Pipeline::new(&rig.device).in_place(&mut *values).chunk_rows(256 * KIB).depth(2).run(
            |chunk| {
                let stream = if chunk.index() % 2 == 0 { chunk.stream() } else { &rig.stream };
                rig.delay(stream)?;
                rig.launch_affine(stream, chunk.in_place(0)?, 3, chunk.row_offset())
            },
        )?;
        assert_same(values, &expected);
    }
    Ok(())
}

fn later_chunks_are_submitted_while_a_kernel_runs(rig: &Rig) -> Result<()> {
    // The first use of a kind of work may load the driver's own kernels, which waits.
    Pipeline::new(&rig.device)
        .input(&vec![0u8; 30 * MIB])
        .output(&mut [0u8; 3])
        .rows(3)
        .run(|_| Ok(()))?;
    for values in [&vec![0u8; 3 * MIB][..], &rig.device.pinned_zeros(3 * MIB)?] {
        let (mut gate, mut small) = (None, [0u8; 3]);
        Pipeline::new(&rig.device)
            .input(values)
            .output(&mut small)
            .rows(3)
            .chunk_rows(1)
            .depth(3)
            .run(|chunk| {
                match chunk.index() {
                    0 => gate = Some(rig.gate(chunk.stream())?),
                    2 => _ = gate.take().unwrap().open(),
                    _ => {}
                }
                Ok(())
            })?;
    }
    Ok(())
}

fn an_error_or_a_panic_leaves_nothing_running(rig: &Rig) -> Result<()> {
    let original = random::<u32>(8 * MIB, 5);
    for values in [&mut original.clone()[..], &mut rig.device.pinned_from(&original)?] {
        for panics in [false, true] {
            let pipeline =
                Pipeline::new(&rig.device).in_place(&mut *values).chunk_rows(MIB / 2).depth(4);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                pipeline.run(|chunk| match chunk.index() {
                    5 => rig.delay(chunk.stream()),
                    6 if panics => panic_quietly(),
                    6 => Err(Error::user("as the test asked")),
                    _ => rig.affine_chunk(chunk),
                })
            }));
            values.fill(1);
            assert_eq!(outcome.is_err(), panics);
            if let Ok(returned) = outcome {
                assert_error!(returned, User, "as the test asked");
            }
            rig.device.synchronize()?;
            assert_same(values, &vec![1; 8 * MIB]);
            assert_eq!(rig.device.memory_stats().device_in_use, 0);
            values.copy_from_slice(&original);
        }
    }
    Ok(())
}

fn an_error_waits_for_work_on_other_streams(rig: &Rig) -> Result<()> {
    let mut delay_ended = None;
    let run = Pipeline::new(&rig.device).in_place(&mut [0u32; 9]).run(|chunk| {
        rig.delay(&rig.stream)?;
        delay_ended = Some(rig.stream.record()?);
        rig.launch_affine(&rig.stream, chunk.in_place(0)?, 3, 0)?;
        Err(Error::user("as the test asked"))
    });
    assert_error!(run, User);
    assert!(delay_ended.unwrap().is_complete()?);
    Ok(())
}

fn bad_plans_name_their_numbers(rig: &Rig) -> Result<()> {
    let new = || Pipeline::new(&rig.device);
    let run = |pipeline: Pipeline<'_>| pipeline.run(|_| panic!("the plan is bad"));
    assert_error!(run(new()), InvalidArgument, "no operands");
    assert_error!(
        run(new().input(&[0u8; 10]).input(&[0u8; 12])),
        InvalidArgument,
        "input 1 has 12",
        "input 0 has 10"
    );
    assert_error!(run(new().input(&[0u8; 10]).rows(4)), InvalidArgument, "10", "4");
    assert_error!(run(new().input(&[0u8; 10]).rows(0)), InvalidArgument);
    assert_error!(run(new().input(&[0u8; 10]).chunk_rows(0)), InvalidArgument);
    assert_error!(run(new().input(&[0u8; 10]).depth(0)), InvalidArgument);
    assert_error!(
        run(new().input(&[0u8; 1024]).rows(1).device_budget(1000)),
        ChunkTooLarge,
        "1024",
        "1000"
    );
    Ok(())
}

fn bad_requests_to_a_chunk_are_errors(rig: &Rig) -> Result<()> {
    let summary = Pipeline::new(&rig.device).input(&[0f32]).output(&mut [0f32]).run(|chunk| {
        assert_error!(chunk.input::<u32>(0), InvalidArgument, "f32", "u32");
        assert_error!(chunk.input::<f32>(1), InvalidArgument, "no input 1");
        assert_error!(chunk.in_place::<f32>(0), InvalidArgument);
        let _first = chunk.output::<f32>(0)?;
        assert_error!(chunk.output::<f32>(0), InvalidArgument, "taken");
        Ok(())
    });
    assert_eq!(summary?.chunks, 1);
    Ok(())
}

fn pipelines_share_a_device(rig: &Rig) -> Result<()> {
    let run = |seed| -> Result<()> {
        let mut values = random::<u32>(5 * MIB, seed);
        let mut expected = values.clone();
        apply_affine(&mut expected, 3, 0);
        Pipeline::new(&rig.device).in_place(&mut values).run(|chunk| rig.affine_chunk(chunk))?;
        assert_same(&values, &expected);
        Ok(())
    };
    std::thread::scope(|scope| {
        [1, 2, 3, 4]
            .map(|seed| scope.spawn(move || run(seed)))
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}
