//! Shaped copies move exactly their elements, on every route.

use std::collections::HashSet;

use fastrand::Rng;
use gpuferry::{Device, Gather, Layout, Pod, Result, Route, RouteChoice, Scatter, Stream};

use crate::placement::{CHOICES, Placement, host, random_shape};
use crate::rig::{Context, KIB, MIB, Rig, assert_error, assert_same, random};

crate::cases![
    random_layouts_agree_with_the_naive_copy_on_every_route,
    large_layouts_cross_slots_and_bands,
    strides_beyond_two_gibibytes_are_exact,
    a_box_in_a_padded_volume_spares_its_surroundings,
    views_of_a_layout_pick_the_right_elements,
    pitched_buffers_have_aligned_rows,
    the_route_follows_width_and_kind_of_memory,
    scattered_pieces_agree_with_their_concatenation,
    descriptions_serve_again_by_reference,
    empty_shapes_pass_through_every_call,
    bad_layouts_name_their_numbers,
    bad_copies_write_nothing,
];

/// Takes an array from the host through two places on the device and back, and checks every byte
/// of each destination. Gives the three routes.
fn round_trip<T: Pod>(
    rig: &Rig,
    stream: &Stream,
    places: &[Placement<T>; 4],
    [pinned, scoped]: [bool; 2],
) -> Result<[Route; 3]> {
    let [a, b, c, d] = places;
    let before = [0, 1, 2, 3].map(|index| random::<T>(places[index].len, index as u64));
    let (source, mut result) = (host(rig, &before[0], pinned)?, host(rig, &before[3], pinned)?);
    let (mut first, mut second) = (rig.stream.upload(&before[1])?, rig.stream.upload(&before[2])?);
    macro_rules! copy_on {
        ($copier:expr) => {
            [
                $copier.copy(
                    a.layout.over(&source[a.skipped..]),
                    b.layout.over(first.slice_mut(b.skipped..)?),
                )?,
                $copier.copy(
                    b.layout.over(first.slice(b.skipped..)?),
                    c.layout.over(second.slice_mut(c.skipped..)?),
                )?,
                $copier.copy(
                    c.layout.over(second.slice(c.skipped..)?),
                    d.layout.over(&mut result[d.skipped..]),
                )?,
            ]
        };
    }
    let reports = if scoped { stream.scope(|s| Ok(copy_on!(s)))? } else { copy_on!(stream) };

    let values = a.read(&source);
    assert_same(&rig.stream.download(&first)?, &b.written(&before[1], &values));
    assert_same(&rig.stream.download(&second)?, &c.written(&before[2], &values));
    assert_same(&result, &d.written(&before[3], &values));
    assert!(reports.iter().all(|report| report.bytes == size_of_val(&values[..])));
    Ok(reports.map(|report| report.route))
}

fn random_layouts_agree_with_the_naive_copy_on_every_route(rig: &Rig) -> Result<()> {
    fn check<T: Pod>(rig: &Rig, stream: &Stream, most: usize, seed: u64) -> Result<[Route; 3]> {
        let random = &mut Rng::with_seed(seed);
        let shape = random_shape(0, most.min(MIB / size_of::<T>()), random);
        let places = [true, false, false, false]
            .map(|repeats| Placement::<T>::random(&shape, repeats, random));
        let _context = Context(format!("seed {seed}, shape {shape:?}"));
        round_trip(rig, stream, &places, [random.bool(), random.bool()])
    }
    // With slots of 512 KiB, modest arrays take several.
    let rig = &rig.reopen(Device::builder().pinned_budget(60 * MIB))?;
    for choice in CHOICES {
        let (stream, mut taken) =
            (rig.device.stream_builder().route(choice).build()?, HashSet::new());
        // These two may take one of the driver's calls for each element.
        let by_calls = matches!(choice, RouteChoice::Driver | RouteChoice::Staged);
        for seed in 0..160 {
            let most = if by_calls { 400 } else { 1 << (seed % 19) };
            let checks = [
                check::<u8>,
                check::<u16>,
                check::<[u8; 3]>,
                check::<f32>,
                check::<u64>,
                check::<[u32; 3]>,
                check::<[u64; 2]>,
                check::<[u8; 200]>,
            ];
            taken.extend(checks[seed as usize % 8](rig, &stream, most, seed)?);
        }
        let forced: &[Route] = match choice {
            RouteChoice::Staged => &[Route::Staged],
            RouteChoice::Driver => &[Route::Driver, Route::Pinned, Route::OnDevice],
            RouteChoice::Repacked => &[Route::Repacked],
            _ => &[Route::Driver, Route::Pinned, Route::OnDevice, Route::Staged, Route::Repacked],
        };
        assert!(forced.iter().all(|route| taken.contains(route)), "{choice:?} took {taken:?}");
    }
    Ok(())
}

fn large_layouts_cross_slots_and_bands(rig: &Rig) -> Result<()> {
    // Elements of 24 bytes straddle the ends of slices and tiles.
    let place = |strides: [isize; 3]| {
        Placement::<[u32; 6]>::new(&[3, 701, 1103], &strides.map(|stride| 24 * stride), [1, 3])
    };
    let (packed, pitched) = (place([701 * 1103, 1103, 1]), place([703 * 1110, 1110, 1]));
    let (transposed, flipped) = (place([1, 3, 2103]), place([701 * 1103, -1103, -1]));
    // While this exists, copies of pinned memory are sliced too.
    let _urgent = rig.streams()?;
    for (choice, pinned, places, expected) in [
        (RouteChoice::Auto, false, [&pitched, &pitched, &packed, &pitched], Route::Staged),
        (RouteChoice::Auto, true, [&pitched, &packed, &pitched, &packed], Route::Pinned),
        (RouteChoice::Auto, false, [&transposed, &pitched, &flipped, &packed], Route::Repacked),
        (RouteChoice::Auto, true, [&flipped, &packed, &packed, &transposed], Route::Repacked),
        (RouteChoice::Staged, false, [&transposed, &packed, &pitched, &transposed], Route::Staged),
    ] {
        let stream = rig.device.stream_builder().route(choice).build()?;
        let [up, _, down] = round_trip(rig, &stream, &places.map(Clone::clone), [pinned, true])?;
        assert_eq!([up, down], [expected; 2]);
    }
    assert_eq!(rig.device.memory_stats().device_in_use, 0);
    Ok(())
}

fn strides_beyond_two_gibibytes_are_exact(rig: &Rig) -> Result<()> {
    // Only the touched pages of the host's array exist, but the CPU device fills its own.
    let pitch = if rig.on_gpu() { (1 << 31) + 1 } else { (1 << 27) + 1 };
    let rows = Layout::pitched([3, 300], pitch)?;
    let (mut on_host, mut on_device) =
        (vec![0u8; 2 * pitch + 300], rig.device.zeros(2 * pitch + 300)?);
    for (seed, choice) in (0..).zip(CHOICES) {
        let (stream, values) =
            (rig.device.stream_builder().route(choice).build()?, random(900, seed));
        stream.copy(&values, rows.over(&mut on_device))?;
        stream.copy(rows.over(&on_device), rows.over(&mut on_host))?;
        assert_same(&[0, 1, 2].map(|row| &on_host[row * pitch..][..300]).concat(), &values);
        assert_same(&stream.download(on_device.slice(2 * pitch..)?)?, &values[600..]);
        assert_same(&stream.download(&stream.upload(rows.over(&on_host))?)?, &values);
    }
    Ok(())
}

fn a_box_in_a_padded_volume_spares_its_surroundings(rig: &Rig) -> Result<()> {
    let volume = Layout::<u16>::pitched([9, 20, 100], 256)?;
    let (from, within, to) = ([2..7, 3..14, 5..95], [1..6, 0..11, 10..100], [4..9, 9..20, 0..90]);
    let (source, old) = (random::<u16>(9 * 20 * 128, 1), random::<u16>(9 * 20 * 128, 2));
    for (choice, pinned) in CHOICES.into_iter().flat_map(|choice| [(choice, false), (choice, true)])
    {
        let stream = rig.device.stream_builder().route(choice).build()?;
        let (mut first, mut second) =
            (rig.device.pitched_zeros([6, 12, 100])?, rig.device.pitched_zeros([5, 11, 91])?);
        stream.fill(second.padded_mut(), 7)?;
        let (input, mut result) = (host(rig, &source, pinned)?, host(rig, &old, pinned)?);
        stream.scope(|s| {
            s.copy(volume.crop(&from)?.over(&input[..]), first.crop_mut(&within)?)?;
            s.copy(first.crop(&within)?, second.crop_mut([0..5, 0..11, 1..91])?)?;
            s.copy(second.crop([0..5, 0..11, 1..91])?, volume.crop(&to)?.over(&mut result[..]))
        })?;

        let (mut expected, mut padded) = (old.clone(), vec![7; second.padded().len()]);
        for (z, y) in (0..5).flat_map(|z| (0..11).map(move |y| (z, y))) {
            let row = &source[((z + 2) * 20 + y + 3) * 128 + 5..][..90];
            expected[((z + 4) * 20 + y + 9) * 128..][..90].copy_from_slice(row);
            padded[(z * 11 + y) * second.pitch_bytes() / 2 + 1..][..90].copy_from_slice(row);
        }
        assert_same(&result, &expected);
        assert_same(&stream.download(second.padded())?, &padded);
    }
    Ok(())
}

fn views_of_a_layout_pick_the_right_elements(rig: &Rig) -> Result<()> {
    let (whole, values) = (Layout::contiguous([2, 3, 4])?, Vec::from_iter(0..24u8));
    let on_device = rig.stream.upload(&values)?;
    for (layout, shape, expected) in [
        (whole.crop([1..2, 1..3, 2..4])?, &[1, 2, 2][..], &[18, 19, 22, 23][..]),
        (whole.slice(2, 3..)?.slice(1, ..=1)?, &[2, 2, 1], &[3, 7, 15, 19]),
        (whole.step(2, -4)?.select(2, 0)?.reshape([3, 2])?, &[3, 2], &[3, 7, 11, 15, 19, 23]),
        (whole.select(2, 1)?, &[2, 3], &[1, 5, 9, 13, 17, 21]),
        (whole.select(0, 1)?.step(0, 2)?.step(1, -3)?, &[2, 2], &[15, 12, 23, 20]),
        (whole.step(2, isize::MIN)?.step(1, 9)?.step(0, -1)?, &[2, 1, 1], &[15, 3]),
        (whole.step(2, -1)?.crop([0..1, 2..3, 1..3])?, &[1, 1, 2], &[10, 9]),
        (whole.permute([1, 2, 0])?.select(0, 0)?, &[4, 2], &[0, 12, 1, 13, 2, 14, 3, 15]),
        (whole.transpose().select(0, 3)?, &[3, 2], &[3, 15, 7, 19, 11, 23]),
        (Layout::with_element_strides([2, 3], [0, -2])?, &[2, 3], &[4, 2, 0, 4, 2, 0]),
        (Layout::contiguous([])?, &[], &[0]),
    ] {
        assert_eq!((layout.shape(), layout.len()), (shape, expected.len()));
        assert_eq!(rig.stream.download(layout.over(&on_device))?, expected);
        assert_eq!(rig.stream.download(&rig.stream.upload(layout.over(&values))?)?, expected);
    }
    Ok(())
}

fn pitched_buffers_have_aligned_rows(rig: &Rig) -> Result<()> {
    let alignment = rig.device.info().pitch_alignment;
    for width in [1, 200, 512, 513] {
        let mut image = rig.device.pitched_zeros::<[u8; 3]>([2, 5, width])?;
        assert_eq!(image.pitch_bytes(), (3 * width).next_multiple_of(alignment));
        assert!(image.padded().device_ptr().is_multiple_of(alignment as u64));
        assert!(3 * image.padded().len() >= 10 * image.pitch_bytes());
        assert_same(&rig.stream.download(&image)?, &vec![[0; 3]; 10 * width]);

        let values = random(10 * width, 1);
        rig.stream.start_upload(rig.device.pinned_from(&values)?, &mut image)?.wait()?;
        assert_same(&rig.stream.start_download(&image, vec![[0; 3]; 10 * width])?.wait()?, &values);
    }
    Ok(())
}

fn the_route_follows_width_and_kind_of_memory(rig: &Rig) -> Result<()> {
    let (pageable, pinned) = (vec![1u8; 4 * MIB], rig.device.pinned_zeros::<u8>(4 * MIB)?);
    let mut buffer = rig.device.zeros::<u8>(4 * MIB)?;
    for (layout, for_pageable, for_pinned) in [
        (Layout::pitched([4, 200], 256)?, Route::Driver, Route::Pinned),
        (Layout::pitched([4000, 1000], 1024)?, Route::Staged, Route::Pinned),
        (Layout::pitched([100_000, 4], 16)?, Route::Staged, Route::Repacked),
        (Layout::contiguous([2000, 2000])?.transpose(), Route::Repacked, Route::Repacked),
        // It merges into one run.
        (Layout::contiguous([10, 10, 10])?, Route::Driver, Route::Pinned),
    ] {
        for (memory, expected) in [(&pageable[..], for_pageable), (&pinned, for_pinned)] {
            let report = rig.stream.copy(layout.over(memory), buffer.slice_mut(..layout.len())?)?;
            assert_eq!(report.route, expected, "{layout:?}");
        }
    }
    Ok(())
}

fn scattered_pieces_agree_with_their_concatenation(rig: &Rig) -> Result<()> {
    /// Pieces of random lengths, some empty, with a guard after each, in no order of address.
    fn cut<'a>(mut memory: &'a mut [u16], mut len: usize, random: &mut Rng) -> Vec<&'a mut [u16]> {
        let (mut pieces, longest) = (Vec::new(), 2 + len / random.usize(1..100));
        while len > 0 {
            let taken = random.usize(..longest).min(len);
            let (piece, rest) = memory.split_at_mut(taken);
            (memory, len) = (&mut rest[taken.min(1)..], len - taken);
            pieces.push(piece);
        }
        random.shuffle(&mut pieces);
        pieces
    }
    for seed in 0..80 {
        let (choice, rng) = (CHOICES[seed as usize % 4], &mut Rng::with_seed(seed));
        let stream = rig.device.stream_builder().route(choice).build()?;
        let place = match seed % 3 {
            0 => Placement::<u16>::random(&random_shape(1, 400, rng), false, rng),
            1 => Placement::new(&[rng.usize(1..300), 1000], &[2048, 2], [3, 3]),
            _ => Placement::new(&[1 << (seed % 23)], &[2], [3, 3]),
        };
        let (len, old, pinned) = (place.layout.len(), random(place.len, 1), rng.bool());
        let (mut source, mut expected) =
            (host(rig, &random(2 * len, 2), pinned)?, random(2 * len, 3));
        let (mut result, mut buffer) = (host(rig, &expected, pinned)?, stream.upload(&old)?);
        let pieces = cut(&mut source, len, rng);
        let targets = cut(&mut result, len, &mut rng.clone());
        stream.scope(|s| {
            s.copy(Gather::new(&pieces), place.layout.over(buffer.slice_mut(place.skipped..)?))?;
            s.copy(place.layout.over(buffer.slice(place.skipped..)?), Scatter::new(targets))
        })?;

        let values = pieces.concat();
        assert_same(&stream.download(&buffer)?, &place.written(&old, &values));
        let places = cut(&mut expected, len, rng).into_iter().flatten();
        places.zip(values).for_each(|(place, value)| *place = value);
        assert_same(&result, &expected);
    }
    let long = [rig.device.pinned_zeros::<u8>(MIB)?, rig.device.pinned_zeros(MIB)?];
    let mut buffer = rig.device.zeros(2 * MIB)?;
    assert_eq!(rig.stream.copy(Gather::new(&long), &mut buffer)?.route, Route::Pinned);
    let short = long.iter().flat_map(|piece| piece.chunks(4 * KIB));
    assert_eq!(rig.stream.copy(Gather::new(short), &mut buffer)?.route, Route::Staged);
    Ok(())
}

fn descriptions_serve_again_by_reference(rig: &Rig) -> Result<()> {
    let (mut pieces, mut matrix, values) = ([[0u8; 2]; 2], [0u8; 4], [[1, 2], [3, 4]]);
    let (gather, mut scatter) = (Gather::new(&values), Scatter::new(&mut pieces));
    let mut turned = Layout::contiguous([2, 2])?.transpose().over(&mut matrix[..]);
    for _ in 0..2 {
        rig.stream.copy(&rig.stream.upload(&gather)?, &mut turned)?;
        rig.stream.copy(&rig.stream.upload(&turned)?, &mut scatter)?;
    }
    assert_eq!((pieces, matrix), (values, [1, 3, 2, 4]));
    Ok(())
}

fn empty_shapes_pass_through_every_call(rig: &Rig) -> Result<()> {
    for (choice, shape) in CHOICES.into_iter().zip([&[0][..], &[3, 0, 5], &[2, 0], &[3, 0, 5]]) {
        let stream = rig.device.stream_builder().route(choice).build()?;
        let (layout, mut none) = (Layout::<f32>::contiguous(shape)?, [0.0; 0]);
        let (mut pitched, flat) =
            (rig.device.pitched_zeros(shape)?, stream.upload(layout.over(&none))?);
        assert_eq!(stream.copy(layout.over(&flat), &mut pitched)?.bytes, 0);
        assert_eq!(stream.scope(|s| s.copy(&pitched, layout.over(&mut none)))?.bytes, 0);
        assert_eq!(stream.copy(Gather::new(&[none; 3]), &mut pitched)?.bytes, 0);
        assert_eq!(stream.copy(&pitched, Scatter::new(&mut [none; 0]))?.bytes, 0);
        assert!(stream.download(layout.transpose().step(0, -2)?.over(&flat))?.is_empty());
        let pipeline = gpuferry::Pipeline::new(&rig.device).input(layout.over(&[])).halo(2);
        let summary = pipeline.output(layout.over(&mut none)).run(|_| Ok(()))?;
        assert_eq!((summary.rows, summary.bytes_uploaded), (shape[0], 0));
    }
    let corner = Layout::contiguous([2, 3])?.crop([2..2, 3..3])?;
    assert!(rig.stream.upload(corner.over(&[0u8; 6]))?.is_empty());
    let mut units = rig.device.pitched_zeros::<()>([3, 4])?;
    assert_eq!(rig.stream.copy(&[(); 12], &mut units)?.bytes, 0);
    let crowded = Layout::with_byte_strides([3, 4], [1, 1])?;
    assert_eq!(rig.stream.copy(&units, crowded.over(&mut [(); 12]))?.bytes, 0);
    assert_eq!(rig.stream.upload(crowded.select(0, 2)?.select(0, 3)?.over(&[()]))?.len(), 1);
    Ok(())
}

fn bad_layouts_name_their_numbers(rig: &Rig) -> Result<()> {
    let (whole, huge) = (Layout::<f32>::contiguous([4, 6])?, 1 << 40);
    for (made, text) in [
        (
            Layout::pitched([64, 50], 199),
            "199 bytes is less than a row of shape [64, 50], which has 200",
        ),
        (Layout::contiguous([huge, huge]), "[1099511627776, 1099511627776]"),
        (Layout::contiguous([usize::MAX]), "18446744073709551615"),
        (Layout::pitched([2, 1], usize::MAX), "18446744073709551615"),
        (Layout::with_element_strides([2], [isize::MAX]), "9223372036854775807"),
        (Layout::with_byte_strides([2], [isize::MIN]), "-9223372036854775808"),
        (Layout::with_byte_strides([huge, huge], [0, 0]), "exceeds the address space"),
        (Layout::with_byte_strides([2, 3], [4]), "[2, 3] doesn't go with the strides [4]"),
        (Layout::contiguous([1; 9]), "9 dimensions"),
        (whole.crop([0..4, 2..7]), "[0..4, 2..7] don't fit shape [4, 6]"),
        (whole.crop([0..1, 0..1, 0..1]), "don't fit"),
        (whole.step(1, 0), "axis 1 is 0"),
        (whole.step(2, 1), "no axis 2"),
        (whole.select(0, 4), "no index 4"),
        (whole.permute([1, 1]), "[1, 1] is no order"),
        (whole.reshape([5, 5]), "has 24 elements but [5, 5] has 25"),
        (whole.transpose().reshape([24]), "[6, 4] with byte strides [4, 24] can't become [24]"),
    ] {
        assert_error!(made, InvalidLayout, text);
    }
    assert_error!(
        rig.device.pitched_zeros::<u8>([1 << 62, 1]),
        InvalidLayout,
        "4611686018427387904"
    );
    assert_error!(rig.device.pitched_zeros::<u8>([huge, 1]), OutOfDeviceMemory);
    assert_error!(whole.slice(1, 2..7), OutOfBounds, "2..7", "6");
    Ok(())
}

fn bad_copies_write_nothing(rig: &Rig) -> Result<()> {
    let (stream, whole) = (&rig.stream, Layout::contiguous([4, 6])?);
    let (mut host, mut buffer) = ([1u16; 24], stream.upload(&[7u16; 24])?);
    let mut image = rig.device.pitched_zeros::<u16>([6, 4])?;
    assert_error!(stream.copy(whole.over(&host), &mut image), ShapeMismatch, "[4, 6]", "[6, 4]");
    assert_error!(stream.copy(&host[1..], &mut image), LengthMismatch, "23", "24");
    assert_error!(stream.copy(Gather::new([&host, &host]), &mut buffer), LengthMismatch, "48");
    assert_error!(stream.copy(whole.over(&host[1..]), &mut buffer), InvalidLayout, "48", "46");
    assert_error!(stream.copy(&host, whole.over(buffer.slice_mut(2..)?)), InvalidLayout, "44");
    assert_error!(stream.copy(whole.over(&image), &mut host), InvalidLayout, "shape of its own");
    assert_error!(stream.upload(&image), InvalidArgument, "device memory");
    for (strides, text) in
        [([0, 2], "by 0 bytes"), ([10, 2], "at least 12"), ([12, 1], "at least 2")]
    {
        let overlapping = Layout::with_byte_strides([4, 6], strides)?;
        assert_error!(stream.copy(&buffer, overlapping.over(&mut host)), InvalidLayout, text);
        assert_error!(stream.copy(&host, overlapping.over(&mut buffer)), InvalidLayout, text);
    }
    assert_eq!((host, stream.download(&buffer)?), ([1; 24], vec![7; 24]));
    assert_eq!(stream.download(&image)?, [0; 24]);
    Ok(())
}
