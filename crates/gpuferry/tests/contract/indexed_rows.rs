//! Rows of a table by their indices. `conversions` has them with any layouts and types.

use gpuferry::{Converted, DeviceBuffer, Layout, Pipeline, RawArray, Result};

use crate::rig::{Context, MIB, Rig, assert_error, assert_same, block_on, random, tripled};

crate::cases![
    rows_of_any_width_are_gathered_and_the_last_of_each_is_scattered,
    few_rows_of_a_long_table_take_little_memory,
    futures_and_pipelines_take_rows_in_order,
    rows_keep_their_shape,
    a_scatter_whose_start_and_end_are_overwritten_waits_for_the_legacy_stream,
    wrong_indices_and_tables_are_refused,
];

fn rows_of_any_width_are_gathered_and_the_last_of_each_is_scattered(rig: &Rig) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for width in [1, 7, 127, 128, 400, 4096, 40_000, 700_001] {
        let (rows, _context) = ((1_500_000 / width).min(9000), Context(format!("width {width}")));
        let (layout, mut table) =
            (Layout::contiguous([rows, width])?, random::<u8>(rows * width, 1));
        let ids = Vec::from_iter((0..2 * rows).map(|_| rng.usize(..rows)));
        let gathered = rig.stream.upload(layout.over(&table).take_rows(&ids)?)?;
        let expected = Vec::from_iter(ids.iter().map(|id| &table[id * width..][..width])).concat();
        assert_same(&rig.stream.download(&gathered)?, &expected);

        let (values, mut expected) = (random::<u8>(expected.len(), 2), table.clone());
        for (id, row) in ids.iter().zip(values.chunks(width)) {
            expected[id * width..][..width].copy_from_slice(row);
        }
        rig.stream.copy(&rig.stream.upload(&values)?, layout.over(&mut table).take_rows(&ids)?)?;
        assert_same(&table, &expected);
    }
    Ok(())
}

fn few_rows_of_a_long_table_take_little_memory(rig: &Rig) -> Result<()> {
    let (mut table, far) = ([0u8; 3], 1usize << 45);
    let address = table.as_mut_ptr().expose_provenance();
    let rows =
        RawArray::on_host(address, &[far], 1).take_rows(&[2, 0, 2, -(far as i64)], &[2, 2])?;
    let (values, mut batch) = (rig.stream.upload(&[1u8, 2, 3, 4])?, rig.stream.batch());
    // SAFETY: the rows that are named lie in `table`, which is left alone meanwhile.
    unsafe { batch.copy(&RawArray::on_device(values.device_ptr() as usize, &[2, 2], 1), &rows) }?;
    batch.run(|| Ok(()))?;
    assert_eq!(table, [4, 0, 3]);
    Ok(())
}

fn futures_and_pipelines_take_rows_in_order(rig: &Rig) -> Result<()> {
    let (layout, table, stream) =
        (Layout::contiguous([500, 100])?, random::<u16>(50_000, 1), &rig.stream);
    let ids = Vec::from_iter((0..500).rev());
    let reversed = Vec::from_iter(table.rchunks(100).flatten().map(|&value| u32::from(value)));
    let rows = Converted::new(layout.over(table).take_rows(&ids)?);
    let (_, mut on_device): (_, DeviceBuffer<u32>) = block_on(stream.upload_async(rows)?)?;
    rig.delay(stream)?;
    rig.launch_affine(stream, on_device.as_view_mut(), 3, 0)?;
    let layout = Layout::contiguous([500, 100])?;
    let rows = layout.over(vec![0u32; 50_000]).take_rows(&ids)?;
    let mut table = block_on(stream.copy_async(on_device, rows)?)?.1.into_inner();
    let gathered = |table: &[u32]| Vec::from_iter(table.rchunks(100).flatten().copied());
    assert_same(&gathered(&table), &tripled(&reversed));

    let pipeline = Pipeline::new(&rig.device).in_place(layout.over(&mut table).take_rows(&ids)?);
    pipeline.chunk_rows(77).run(|chunk| rig.affine_chunk(chunk))?;
    assert_same(&gathered(&table), &tripled(&tripled(&reversed)));
    Ok(())
}

fn rows_keep_their_shape(rig: &Rig) -> Result<()> {
    let (layout, mut table, ids) =
        (Layout::contiguous([4, 10])?, Vec::from_iter(0..40u32), [0, 3, 0]);
    let mut image = rig.device.pitched_zeros([10, 3])?;
    assert_error!(rig.stream.copy(layout.over(&table).take_rows(&ids)?, &mut image), ShapeMismatch);
    for (rows, factors) in [(0..2, [1, 1, 1, 3]), (2..3, [3, 1, 1, 3])] {
        let pipeline =
            Pipeline::new(&rig.device).in_place(layout.over(&mut table).take_rows(&ids)?);
        pipeline.only_rows(rows).run(|chunk| {
            let values = chunk.in_place::<u32>(0)?;
            assert_eq!(values.len(), 10 * chunk.rows());
            rig.launch_affine(chunk.stream(), values, 3, 0)
        })?;
        let is_changed = [1, 11, 21, 31].map(|at| table[at] != at as u32);
        assert_eq!(is_changed, factors.map(|factor| factor == 3));
    }
    Ok(())
}

/// A batch cuts a copy into parts of 1 GiB, of which the first here writes only its second row.
fn a_scatter_whose_start_and_end_are_overwritten_waits_for_the_legacy_stream(
    rig: &Rig,
) -> Result<()> {
    let ([_, blocking, _, legacy], mut table) = (&rig.streams()?, vec![0u8; 2 * MIB]);
    let (mut row, mut ids) = (rig.device.zeros::<u8>(MIB)?, vec![0; 1025]);
    ids[1] = 1;
    let rows = RawArray::on_host(table.as_mut_ptr().expose_provenance(), &[2, MIB], 1);
    let repeated = RawArray::on_device(row.device_ptr() as usize, &[ids.len(), MIB], 1);
    let (sevens, mut batch) = (rig.stream.upload(&vec![7u8; MIB])?, blocking.batch());
    // SAFETY: both arrays outlive the batch, and CUDA orders it after the legacy stream's copy.
    unsafe {
        batch.copy(&repeated.with_byte_strides(&[0, 1])?, &rows.take_rows(&ids, &[ids.len()])?)
    }?;
    rig.delay(legacy)?;
    legacy.queue_copy(&sevens, &mut row)?;
    batch.run(|| Ok(()))?;
    assert!(table.iter().all(|&byte| byte == 7));
    Ok(())
}

fn wrong_indices_and_tables_are_refused(rig: &Rig) -> Result<()> {
    let (layout, mut table, buffer) =
        (Layout::contiguous([3, 2])?, [0; 6], rig.stream.upload(&[1; 6])?);
    let over = || layout.over(&table);
    assert_error!(
        over().take_rows(&[0, 3]),
        RowIndexOutOfRange,
        "index 3, at position 1",
        "3 rows"
    );
    assert_error!(over().take_rows(&[-4]), RowIndexOutOfRange, "index -4");
    assert_error!(over().take_rows(&[u64::MAX]), RowIndexOutOfRange, "18446744073709551615");
    assert_error!(over().take_rows(&[i128::MIN]), RowIndexOutOfRange);
    assert_error!(
        Layout::<i32>::contiguous([0; 0])?.over(&table).take_rows(&[0]),
        InvalidLayout,
        "axis"
    );
    assert_error!(
        rig.stream.download(layout.over(&buffer).take_rows(&[0])?),
        InvalidLayout,
        "host"
    );
    assert_error!(
        rig.stream.upload(layout.over(&table[..5]).take_rows(&[0])?),
        InvalidLayout,
        "needs"
    );
    assert_error!(
        rig.stream.copy(&buffer, layout.over(&mut table).take_rows(&[0])?),
        LengthMismatch
    );
    let repeated = Layout::with_element_strides([3, 2], [1, 1])?.over(&mut table);
    assert_error!(
        rig.stream.copy(&buffer, repeated.take_rows(&[0, 1, 2])?),
        InvalidLayout,
        "overlap"
    );
    assert_error!(
        RawArray::on_host(64, &[3], 1).take_rows(&[0, 1], &[3]),
        InvalidLayout,
        "2 indices"
    );
    assert!(
        rig.stream.upload(layout.over(&table).take_rows::<u8>(&[])?)?.is_empty() && table == [0; 6]
    );
    Ok(())
}
