//! Pipelines over strided operands, with halos, and over frames.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use gpuferry::{
    AddKernel, Chunk, CopyKernel, Device, Error, FramePipeline, Gather, Layout, Pipeline, Result,
    Route, Scatter,
};

use crate::placement::{CHOICES, Placement, host, random_shape};
use crate::rig::{
    Context, KIB, MIB, Rig, apply_affine, assert_error, assert_same, panic_quietly, random,
};

crate::cases![
    strided_operands_give_the_packed_result,
    scattered_operands_are_cut_anywhere,
    a_stencil_gives_its_unchunked_result,
    halos_fit_the_budget,
    bad_shapes_and_halos_name_their_numbers,
    frames_come_back_in_order_from_a_source_that_is_held_back,
    frames_may_be_padded_and_change_their_size,
    a_failure_among_frames_leaves_nothing_running,
    countless_empty_rows_neither_hang_nor_overflow,
];

fn strided_operands_give_the_packed_result(rig: &Rig) -> Result<()> {
    let copy = CopyKernel::new(&rig.device)?;
    for seed in 0..80 {
        let (choice, rng) = (CHOICES[seed as usize % 4], &mut Rng::with_seed(seed));
        let _context = Context(format!("seed {seed}"));
        let shape = random_shape(1, if seed % 4 == 2 { 300 } else { 1 << (seed % 19) }, rng);
        let places =
            [true, false, false].map(|repeats| Placement::<u32>::random(&shape, repeats, rng));
        let before = [0, 1, 2].map(|index| random::<u32>(places[index].len, index as u64));
        let [a, b, c] = before.each_ref().map(|values| host(rig, values, rng.bool()));
        let ([input, output, both], (a, mut b, mut c)) = (&places, (a?, b?, c?));
        let summary = Pipeline::new(&rig.device)
            .input(input.layout.over(&a[input.skipped..]))
            .output(output.layout.over(&mut b[output.skipped..]))
            .in_place(both.layout.over(&mut c[both.skipped..]))
            .route(choice)
            .chunk_rows(shape[0].div_ceil(rng.usize(1..10)))
            .run(|chunk| copy.launch(chunk).and_then(|()| rig.affine_chunk(chunk)))?;

        let mut changed = both.read(&before[2]);
        apply_affine(&mut changed, 3, 0);
        assert_same(&b, &output.written(&before[1], &input.read(&a)));
        assert_same(&c, &both.written(&before[2], &changed));
        assert_eq!((summary.rows, summary.bytes_uploaded), (shape[0], 8 * changed.len()));
    }
    let mut image = rig.device.pinned_zeros::<u8>(2 * MIB)?;
    for (width, route) in [(60, Route::Pinned), (4, Route::Staged)] {
        let rows = Layout::pitched([32 * KIB, width], 64)?.over(&mut image);
        assert_eq!(Pipeline::new(&rig.device).in_place(rows).run(|_| Ok(()))?.routes, [route]);
    }
    Ok(())
}

fn scattered_operands_are_cut_anywhere(rig: &Rig) -> Result<()> {
    let (copy, values, mut results) =
        (CopyKernel::new(&rig.device)?, random(9009, 1), vec![[0u16; 7]; 1287]);
    Pipeline::new(&rig.device)
        .input(Gather::<u16>::new(values.chunks(100).rev()))
        .output(Scatter::new(&mut results))
        .chunk_rows(1000)
        .run(|chunk| copy.launch(chunk))?;
    assert_same(results.as_flattened(), &values.chunks(100).rev().collect::<Vec<_>>().concat());
    Ok(())
}

/// Adds the rows `reach` before and after each, or the array's first or last row where there is none.
fn far_neighbours(add: &AddKernel<u32>, chunk: &Chunk<'_>, reach: usize) -> Result<()> {
    let (input, mut output) = (chunk.input::<u32>(0)?, chunk.output::<u32>(0)?);
    let (row_len, own) = (output.len() / chunk.rows(), chunk.halo_before());
    let last = own + chunk.rows() + chunk.halo_after() - 1;
    assert_eq!(input.len(), (last + 1) * row_len);
    let row = |index: usize| input.slice(index * row_len..(index + 1) * row_len);
    for (index, sum) in (own..).zip(output.chunks_mut(row_len)?) {
        let (before, after) = (row(index.saturating_sub(reach))?, row(last.min(index + reach))?);
        add.launch_on(chunk.stream(), before, after, sum)?;
    }
    Ok(())
}

fn a_stencil_gives_its_unchunked_result(rig: &Rig) -> Result<()> {
    let add = AddKernel::new(&rig.device)?;
    for seed in 0..60 {
        let (rng, _context) = (&mut Rng::with_seed(seed), Context(format!("seed {seed}")));
        let (rows, width, reach) =
            (rng.usize(1..30), rng.usize(1..500), rng.usize(..2 << (seed % 5)));
        let place = Placement::<u32>::random(&[rows, width], true, rng);
        let (input, mut output) =
            (host(rig, &random(place.len, seed), rng.bool())?, vec![7; rows * width]);
        let only =
            if rng.bool() { 0..rows } else { rng.usize(..=rows / 2)..rng.usize(rows / 2..=rows) };
        let mut next = only.start;
        Pipeline::new(&rig.device)
            .input(place.layout.over(&input[place.skipped..]))
            .output(&mut output)
            .halo(reach)
            .only_rows(only.clone())
            .chunk_rows(rng.usize(1..10))
            .depth(rng.usize(1..5))
            .run(|chunk| {
                assert_eq!((chunk.row_offset(), chunk.halo_before()), (next, reach.min(next)));
                next += chunk.rows();
                assert_eq!(chunk.halo_after(), reach.min(rows - next));
                far_neighbours(&add, chunk, reach)
            })?;

        let (values, mut expected) = (place.read(&input), vec![7; rows * width]);
        for (row, column) in only.flat_map(|row| (0..width).map(move |column| (row, column))) {
            let [before, after] = [row.saturating_sub(reach), (row + reach).min(rows - 1)];
            expected[row * width + column] =
                values[before * width + column].wrapping_add(values[after * width + column]);
        }
        assert_same(&output, &expected);
    }
    Ok(())
}

fn halos_fit_the_budget(rig: &Rig) -> Result<()> {
    let values = vec![0u8; 1000 * KIB];
    let run = |halo, budget| {
        let pipeline = Pipeline::new(&rig.device).input(&values).rows(1000);
        pipeline.halo(halo).device_budget(budget).run(|_| Ok(()))
    };
    for (halo, budget) in [(2, 100 * KIB), (20, 100 * KIB), (usize::MAX, MIB)] {
        let summary = run(halo, budget)?;
        assert!(summary.device_bytes <= budget, "{summary:?}");
        assert!(summary.bytes_uploaded <= 2100 * KIB || halo > 20, "{summary:?}");
    }
    assert_error!(run(50, 100 * KIB), ChunkTooLarge, "103424");
    Ok(())
}

fn bad_shapes_and_halos_name_their_numbers(rig: &Rig) -> Result<()> {
    let (new, whole, values) =
        (|| Pipeline::new(&rig.device), Layout::contiguous([4, 6])?, [0u8; 24]);
    let run = |pipeline: Pipeline<'_>| pipeline.run(|_| panic!("the plan is bad"));
    let shaped = || new().input(whole.over(&values));
    assert_error!(
        run(shaped().input(whole.transpose().over(&values))),
        InvalidArgument,
        "6 rows",
        "has 4"
    );
    assert_error!(run(shaped().input(&values[1..])), InvalidArgument, "23", "4 equal rows");
    assert_error!(run(shaped().only_rows(2..5)), InvalidArgument, "rows 2..5", "4");
    let (copy, mut result) = (CopyKernel::new(&rig.device)?, [0u8; 24]);
    let with_halo = shaped().output(&mut result).halo(1).chunk_rows(2);
    assert_error!(with_halo.run(|chunk| copy.launch(chunk)), InvalidArgument, "1 after");
    assert_error!(run(new().input(whole.over(&values[1..]))), InvalidLayout, "24", "23");
    assert_error!(run(new().in_place(&mut [0u8; 4]).halo(1)), InvalidArgument, "halo");
    assert_error!(run(new().input(&rig.device.zeros::<u8>(4)?)), InvalidArgument, "device memory");
    let repeating = Layout::with_element_strides([4, 6], [0, 1])?;
    assert_error!(run(new().output(repeating.over(&mut [0u8; 6]))), InvalidLayout, "overlap");
    let endless = Layout::with_element_strides([1, isize::MAX as usize], [0, 0])?.over(&values);
    assert_error!(run(new().input(endless).input(endless).input(endless)), ChunkTooLarge);
    Ok(())
}

fn frames_come_back_in_order_from_a_source_that_is_held_back(rig: &Rig) -> Result<()> {
    let copy = CopyKernel::new(&rig.device)?;
    for (depth, count) in [(1, 5), (3, 200), (usize::MAX, 3), (4, 0)] {
        let (asked, delivered) = (Cell::new(0), Cell::new(0));
        let frames = std::iter::from_fn(|| {
            assert!(asked.get() - delivered.get() < depth as u64 && asked.get() <= count);
            let seed = asked.replace(asked.get() + 1);
            (seed < count).then(|| random::<u32>(4 * KIB, seed))
        });
        let compute = |chunk: &Chunk<'_>| {
            assert_eq!((chunk.row_offset(), chunk.rows()), (chunk.index() * 4 * KIB, 4 * KIB));
            if chunk.index() == 1 {
                rig.delay(chunk.stream())?;
            }
            copy.launch(chunk)
        };
        let pipeline = FramePipeline::new(&rig.device).depth(depth);
        let summary = pipeline.run(frames, compute, |frame, result: &[u32]| {
            assert_same(result, &random(4 * KIB, delivered.replace(delivered.get() + 1)));
            assert_same(result, &frame);
            let stats = rig.device.memory_stats();
            assert!(stats.device_in_use <= 3 * 32 * KIB && stats.pinned_in_use <= 3 * 16 * KIB);
            Ok(())
        })?;
        assert_eq!((summary.chunks as u64, delivered.get()), (count, count));
        assert_eq!(summary.bytes_downloaded, count as usize * 16 * KIB);
        assert!(count < 200 || summary.depth == 3, "{summary:?}");
    }
    Ok(())
}

fn frames_may_be_padded_and_change_their_size(rig: &Rig) -> Result<()> {
    let video = random::<u8>(3 * MIB, 1);
    // The second device can't pin the results.
    for device in [&rig.device, &rig.open(Device::builder().pinned_budget(0))?] {
        let (copy, mut results) = (CopyKernel::new(device)?, Vec::new());
        let lengths = [5, 0, 1000, 3, 3 * MIB, 7, 0, MIB];
        FramePipeline::new(device).depth(2).run(
            lengths.map(|len| &video[..len]),
            |chunk| copy.launch(chunk),
            |_, result: &[u8]| {
                results.push(result.to_vec());
                Ok(())
            },
        )?;
        assert!(results == lengths.map(|len| &video[..len]));
    }

    let (copy, rows) = (CopyKernel::new(&rig.device)?, Layout::pitched([64, 200], 256)?);
    let padded = || FramePipeline::new(&rig.device).layout(rows).output_len(64 * 50);
    let check = |frame: &[u8], result: &[u32]| {
        let expected: Vec<_> = frame.chunks(256).flat_map(|row| &row[..200]).copied().collect();
        assert_same(bytemuck::cast_slice(result), &expected);
        Ok(())
    };
    let pinned = rig.device.pinned_from(&video[..10 * 64 * 256])?;
    let summary = padded().run(pinned.chunks(64 * 256), |chunk| copy.launch(chunk), check)?;
    assert_eq!((summary.chunks, summary.rows, summary.routes), (10, 640, vec![Route::Pinned; 2]));
    let (frames, mut delivered) = ([MIB, MIB, MIB, 99, MIB].map(|len| &video[..len]), 0);
    let count =
        |frame: &[u8], result: &[u32]| check(&frame[..64 * 256], result).map(|()| delivered += 1);
    assert_error!(
        padded().run(frames, |chunk| copy.launch(chunk), count),
        InvalidLayout,
        "frame 3",
        "99"
    );
    assert_eq!(delivered, 3);
    assert_error!(padded().depth(0).run([&video[..]], |_| Ok(()), check), InvalidArgument, "depth");
    Ok(())
}

fn a_failure_among_frames_leaves_nothing_running(rig: &Rig) -> Result<()> {
    for (stage, panics) in [(0, true), (1, false), (1, true), (2, false), (2, true)] {
        let fail = |at: usize, now: bool| match at == stage && now {
            true if panics => panic_quietly(),
            true => Err(Error::user("as the test asked")),
            false => Ok(()),
        };
        let (mut delay_ended, mut delivered) = (None, 0);
        let frames = (0..).map(|index| fail(0, index == 6).map(|()| vec![1u8; MIB]).unwrap());
        let compute = |chunk: &Chunk<'_>| {
            if chunk.index() == 2 {
                rig.delay(&rig.stream)?;
                delay_ended = Some(rig.stream.record()?);
                rig.stream.fill(chunk.output(0)?, 1u8)?;
            }
            fail(1, chunk.index() == 2)
        };
        let deliver = |_, _: &[u8]| {
            delivered += 1;
            fail(2, delivered == 2)
        };
        let run = || FramePipeline::new(&rig.device).run(frames, compute, deliver);
        match catch_unwind(AssertUnwindSafe(run)) {
            Ok(returned) => assert_error!(returned, User),
            Err(_) => assert!(panics),
        }
        assert!(delay_ended.map_or(Ok(stage == 2), |event| event.is_complete())?);
        rig.device.synchronize()?;
        let stats = rig.device.memory_stats();
        assert_eq!((stats.device_in_use, stats.pinned_in_use), (0, 0));
    }
    Ok(())
}

fn countless_empty_rows_neither_hang_nor_overflow(rig: &Rig) -> Result<()> {
    let tall = Layout::<u8>::contiguous([isize::MAX as usize, 0])?;
    assert_eq!(Pipeline::new(&rig.device).input(tall.over(&[])).run(|_| Ok(()))?.chunks, 1);
    let frames = FramePipeline::new(&rig.device).layout(tall);
    assert_error!(frames.run([[]; 3], |_| Ok(()), |_, _: &[u8]| Ok(())), InvalidLayout, "frame 2");
    let units = [usize::MAX / 2 + 1, usize::MAX / 2 + 2].map(|len| &[(); usize::MAX][..len]);
    let frames = FramePipeline::new(&rig.device).depth(1);
    assert_error!(frames.run(units, |_| Ok(()), |_, _: &[()]| Ok(())), InvalidLayout, "frame 1");
    Ok(())
}
