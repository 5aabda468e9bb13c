//! Copies that convert. `scripts/test-processors` runs these with each of the host's vector loops.

use gpuferry::trace::SpanKind;
use gpuferry::{
    Bool, Converted, DeviceBuffer, ElementType, Gather, Layout, Pipeline, RawArray, Result, Route,
    RouteChoice, Scatter,
};
use half::bf16;

use crate::exact_casts::{TYPES, awkward, cast};
use crate::rig::{Context, MIB, Rig, assert_error, assert_same, block_on, random};

crate::cases![
    every_16_bit_value_becomes_every_type_on_either_side,
    the_other_types_convert_exactly_on_either_side,
    any_layouts_byte_orders_and_rows_convert,
    every_kind_of_memory_and_of_call_converts,
    a_pipeline_converts_both_ways,
    a_trace_counts_padding_as_it_crosses_the_link,
    what_cannot_be_converted_is_refused,
];

fn bytes_of(values: impl Iterator<Item = u64>, element: ElementType) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..element.bytes()]));
    bytes
}

/// Within the device a kernel converts, and in `pack` the workers' loops do.
fn check_on_either_side(rig: &Rig, values: &[u64], from: ElementType) -> Result<()> {
    let source = bytes_of(values.iter().copied(), from);
    let on_device = rig.stream.upload(&source)?;
    for to in TYPES {
        let _context = Context(format!("{from:?} to {to:?}"));
        let expected = bytes_of(values.iter().map(|&bits| cast(bits, from, to)), to);
        let (shape, mut packed) = ([values.len()], vec![0; expected.len()]);
        let on_host = RawArray::on_host(source.as_ptr().expose_provenance(), &shape, from.bytes());
        on_host.converted(from, to)?.pack(&source, &mut packed)?;
        assert_same(&packed, &expected);

        let array = RawArray::on_device(on_device.device_ptr() as usize, &shape, from.bytes());
        let mut batch = rig.stream.batch();
        // SAFETY: the source outlives the batch, and the result is read only afterwards.
        let places = unsafe { batch.copy_to_new(&[array.converted(from, to)?]) }?;
        batch.run(|| Ok(()))?;
        assert_same(&rig.stream.download(&*places[0].0)?, &expected);
    }
    Ok(())
}

fn every_16_bit_value_becomes_every_type_on_either_side(rig: &Rig) -> Result<()> {
    let mut small = TYPES.into_iter().filter(|from| from.bytes() <= 2);
    small.try_for_each(|from| {
        check_on_either_side(rig, &Vec::from_iter(0..1 << (8 * from.bytes())), from)
    })
}

fn the_other_types_convert_exactly_on_either_side(rig: &Rig) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    TYPES.into_iter().filter(|from| from.bytes() > 2).try_for_each(|from| {
        check_on_either_side(
            rig,
            &Vec::from_iter((0..50_003).map(|_| awkward(from, &mut rng))),
            from,
        )
    })
}

/// An array within some bytes, with any gaps, order of axes, directions, alignment and byte order.
struct Placed {
    memory: Vec<u8>,
    first: usize,
    strides: [isize; 3],
    element: ElementType,
    is_swapped: bool,
}

impl Placed {
    fn new(shape: [usize; 3], element: ElementType, rng: &mut fastrand::Rng) -> Self {
        let (mut axes, mut strides, is_packed) = ([2, 1, 0], [0; 3], rng.u8(..3) == 0);
        if !is_packed && rng.bool() {
            rng.shuffle(&mut axes);
        }
        let (mut first, mut len) = ([0, 8, 3][rng.usize(..3)], element.bytes());
        for axis in axes {
            let stride =
                len + if is_packed { 0 } else { [0, 0, 1, element.bytes()][rng.usize(..4)] };
            let is_backwards = !is_packed && rng.u8(..5) == 0;
            strides[axis] = if is_backwards { -(stride as isize) } else { stride as isize };
            first += usize::from(is_backwards) * stride * (shape[axis] - 1);
            len += stride * (shape[axis] - 1);
        }
        let (memory, is_swapped) = (random(len + 16, rng.u64(..)), rng.u8(..4) == 0);
        Self { memory, first, strides, element, is_swapped }
    }

    fn describe(&self, array: RawArray) -> Result<RawArray> {
        let array = array.with_byte_strides(&self.strides)?;
        if self.is_swapped { array.byte_swapped(self.element.bytes()) } else { Ok(array) }
    }

    /// Where an element's bytes lie, from the lowest to the highest.
    fn places(&self, index: [usize; 3]) -> impl Iterator<Item = usize> + use<> {
        let steps = index.iter().zip(self.strides).map(|(&index, stride)| index as isize * stride);
        let (start, bytes) = (self.first.wrapping_add_signed(steps.sum()), self.element.bytes());
        let is_swapped = self.is_swapped;
        (0..bytes).map(move |byte| start + if is_swapped { bytes - 1 - byte } else { byte })
    }
}

fn any_layouts_byte_orders_and_rows_convert(rig: &Rig) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    for case in 0..400 {
        let (is_upload, _context) = (case % 2 == 0, Context(format!("case {case}")));
        let most = if case % 20 < 2 { 400_000 } else { [9, 500, 40_000][case % 3] };
        let widest = [3, 70, 5000][rng.usize(..3)];
        let columns = rng.usize(1..=widest).min(most);
        let middle = rng.usize(1..4);
        let table = [rng.usize(1..=(most / columns / middle).max(1)), middle, columns];
        let index = |_| rng.i64(-(table[0] as i64)..table[0] as i64);
        let rows = (case % 7 < 3).then(|| Vec::from_iter((0..table[0] + case % 4).map(index)));
        let shape = [rows.as_ref().map_or(table[0], Vec::len), middle, columns];
        let host_type = TYPES[rng.usize(..13)];
        let device_type = if case % 5 == 0 { host_type } else { TYPES[rng.usize(..13)] };
        let mut host = Placed::new(table, host_type, &mut rng);
        let device = Placed::new(shape, device_type, &mut rng);

        let (source, destination) = if is_upload { (&host, &device) } else { (&device, &host) };
        let mut expected = destination.memory.clone();
        for at in 0..shape.iter().product() {
            let on_device = [at / columns / middle, at / columns % middle, at % columns];
            let mut on_host = on_device;
            if let Some(rows) = &rows {
                on_host[0] = rows[on_device[0]].rem_euclid(table[0] as i64) as usize;
            }
            let [read, written] =
                if is_upload { [on_host, on_device] } else { [on_device, on_host] };
            let bytes = source.places(read).enumerate();
            let bits = bytes.map(|(byte, at)| u64::from(source.memory[at]) << (8 * byte)).sum();
            let bytes = cast(bits, source.element, destination.element).to_le_bytes();
            destination.places(written).zip(bytes).for_each(|(at, byte)| expected[at] = byte);
        }

        let mut pinned =
            (case % 11 < 3).then(|| rig.device.pinned_from(&host.memory)).transpose()?;
        let mut pageable = std::mem::take(&mut host.memory);
        let memory = pinned.as_deref_mut().unwrap_or(&mut pageable);
        let (start, buffer) =
            (memory.as_mut_ptr().expose_provenance(), rig.stream.upload(&device.memory)?);
        let mut on_host =
            host.describe(RawArray::on_host(start + host.first, &table, host_type.bytes()))?;
        let address = buffer.device_ptr() as usize + device.first;
        let mut on_device =
            device.describe(RawArray::on_device(address, &shape, device_type.bytes()))?;
        if let Some(rows) = &rows {
            on_host = on_host.take_rows(rows, &[rows.len()])?;
        }
        if rng.bool() {
            on_host = on_host.converted(host_type, device_type)?;
        } else {
            on_device = on_device.converted(device_type, host_type)?;
        }
        let route =
            [RouteChoice::Staged, RouteChoice::Repacked, RouteChoice::Driver].get(rng.usize(..9));
        let builder = rig.device.stream_builder().route(route.copied().unwrap_or_default());
        let stream = builder.blocking(rng.bool()).build()?;
        let [from, to] = if is_upload { [&on_host, &on_device] } else { [&on_device, &on_host] };
        let mut batch = if rng.bool() { stream.batch().into_fresh_pages() } else { stream.batch() };
        // SAFETY: both arrays lie within memory that is left alone until the batch has ended.
        unsafe { batch.copy(from, to) }?;
        if rng.bool() {
            batch.run(|| Ok(()))?
        } else {
            batch.run_async(())?.wait()?
        }
        let on_device = rig.stream.download(&buffer)?;
        assert_same(if is_upload { &on_device } else { &*memory }, &expected);
    }
    Ok(())
}

fn every_kind_of_memory_and_of_call_converts(rig: &Rig) -> Result<()> {
    let (stream, bytes) = (&rig.stream, random::<u8>(9 * MIB + 5, 1));
    let floats = Vec::from_iter(bytes.iter().map(|&byte| f32::from(byte)));
    let mut on_device = rig.device.zeros::<f32>(bytes.len())?;
    let mut pinned = rig.device.pinned_from(&bytes)?;
    let report = stream.copy(Converted::new(&pinned), &mut on_device)?;
    assert_eq!((report.route, report.bytes), (Route::Repacked, 4 * bytes.len()));
    pinned.fill(0);
    stream.scope(|s| s.copy(&on_device, Converted::new(&mut pinned)))?;
    assert_same(&pinned, &bytes);

    // The host widens into fresh pages, and narrows from pieces.
    let doubles: Vec<f64> = stream.download(Converted::new(&on_device))?;
    let narrow: DeviceBuffer<bf16> =
        stream.upload(Converted::new(Gather::new(doubles.chunks(999))))?;
    let mut back = vec![0f32; bytes.len()];
    stream.copy(&narrow, Converted::new(Scatter::new(back.chunks_mut(70_001))))?;
    assert_same(&back, &floats);

    let (_, wide) = block_on(stream.upload_async::<i32, _>(Converted::new(bytes.clone()))?)?;
    let (_, flags) = block_on(stream.download_async::<Bool, _>(Converted::new(wide))?)?;
    assert!(flags.iter().zip(&bytes).all(|(flag, &byte)| flag.0 == byte.min(1)));

    let (layout, mut image) =
        (Layout::contiguous([700, 901])?, rig.device.pitched_zeros::<f32>([901, 700])?);
    stream.copy(Converted::new(layout.transpose().over(&bytes)), &mut image)?;
    stream.queue_copy(Converted::new(&narrow), &mut on_device)?;
    let turned = Layout::contiguous([700, 901])?.transpose();
    assert_same(&stream.download(&image)?, &stream.download(turned.over(&on_device))?);
    Ok(())
}

fn a_pipeline_converts_both_ways(rig: &Rig) -> Result<()> {
    let mut short = random::<u16>(300_001, 1);
    let mut long = Vec::from_iter(short.iter().map(|&value| f64::from(value)));
    let expected = crate::rig::tripled(&Vec::from_iter(short.iter().map(|&value| value.into())));
    let pipeline = || Pipeline::new(&rig.device).chunk_rows(70_000);
    pipeline().in_place::<u32>(Converted::new(&mut short)).run(|chunk| rig.affine_chunk(chunk))?;
    pipeline().in_place::<u32>(Converted::new(&mut long)).run(|chunk| rig.affine_chunk(chunk))?;
    assert!(short.iter().zip(&expected).all(|(&got, &whole)| got == whole as u16));
    assert!(long.iter().zip(&expected).all(|(&got, &whole)| got == f64::from(whole)));
    Ok(())
}

fn a_trace_counts_padding_as_it_crosses_the_link(rig: &Rig) -> Result<()> {
    let mut image = rig.device.pitched_zeros::<f32>([1000, 100])?;
    let (bytes, recording) =
        (random::<u8>(image.padded().len(), 1), rig.device.start_trace("case")?);
    rig.stream.copy(Converted::new(&bytes), image.padded_mut())?;
    let trace = recording.finish()?;
    let padding: usize = trace
        .spans
        .iter()
        .filter(|span| span.kind == SpanKind::Upload)
        .map(|span| span.padding_bytes)
        .sum();
    assert!(padding.abs_diff(bytes.len() - 1000 * 100) < 1000, "{padding} of {}", bytes.len());
    Ok(())
}

fn what_cannot_be_converted_is_refused(rig: &Rig) -> Result<()> {
    let (stream, values, mut buffer) = (&rig.stream, [1u8; 4], rig.device.zeros::<f32>(4)?);
    assert_error!(stream.copy(Converted::new(&values[..3]), &mut buffer), LengthMismatch);
    assert_error!(
        stream.copy::<i64>(Converted::new(&values), Converted::new(&mut buffer)),
        InvalidArgument,
        "both"
    );
    let twice = Converted::<_, u16>::new(Converted::new(&values));
    assert_error!(stream.copy(twice, &mut buffer), InvalidLayout, "once");
    let late = Layout::contiguous([4])?.over(Converted::new(&values));
    assert_error!(stream.copy(late, &mut buffer), InvalidLayout, "converted");
    let endless = Layout::with_byte_strides([1 << 62], [0])?.over(&values);
    assert_error!(stream.copy::<u8>(endless, Converted::new(&mut buffer)), LengthMismatch);
    assert_eq!(stream.download(&buffer)?, [0.0; 4]);

    let (raw, [from, to]) = (RawArray::on_host(64, &[4], 4), [ElementType::F32, ElementType::U8]);
    assert_error!(raw.clone().converted(to, from), InvalidLayout, "U8");
    assert_error!(raw.clone().byte_swapped(2)?.converted(from, to), InvalidLayout, "F32");
    let converted = raw.converted(from, to)?;
    assert_error!(Layout::of_raw(&converted), InvalidLayout, "converted");
    assert_error!(converted.byte_swapped(4), InvalidLayout, "first");
    Ok(())
}
