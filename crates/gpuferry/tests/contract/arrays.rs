//! The arrays and views of `ndarray` are sources and destinations as they are.

use gpuferry::{CopyKernel, Pipeline, Result};
use ndarray::{Array, Array2, ArrayD, Axis, s};

use crate::rig::{Rig, assert_error, assert_same, random};

crate::cases![
    views_go_up_and_down,
    interleaved_views_are_written_at_once,
    shared_data_and_many_dimensions_are_handled,
];

fn views_go_up_and_down(rig: &Rig) -> Result<()> {
    let volume = Array::from_shape_vec((30, 40, 50), random::<u32>(60_000, 1)).unwrap();
    let line = volume.slice(s![0, 0, ..;-1]);
    for view in [
        volume.view(),
        volume.t(),
        volume.slice(s![3..20;2, ..;-1, 5..45]),
        volume.slice(s![.., 7..7, ..]),
        line.broadcast((3, 4, 50)).unwrap(),
    ] {
        let buffer = rig.stream.upload(view)?;
        assert_same(&rig.stream.download(&buffer)?, &Vec::from_iter(view.iter().copied()));

        let mut result = Array::zeros(view.t().raw_dim()).reversed_axes();
        result.invert_axis(Axis(1));
        rig.stream.copy(&buffer, &mut result)?;
        assert_eq!(result, view);

        result.fill(0);
        rig.stream.copy(&rig.stream.upload(&*view)?, &mut *result)?;
        assert_eq!(result, view);

        let copy = CopyKernel::new(&rig.device)?;
        result.fill(0);
        let pipeline = Pipeline::new(&rig.device).input(view).output(result.view_mut());
        pipeline.chunk_rows(2).run(|chunk| copy.launch(chunk))?;
        assert_eq!(result, view);
    }
    Ok(())
}

fn interleaved_views_are_written_at_once(rig: &Rig) -> Result<()> {
    let mut pixels = Array2::<u8>::zeros((300_000, 3));
    let channels = [1, 2, 3].map(|seed| random::<u8>(300_000, seed));
    std::thread::scope(|scope| {
        for (channel, values) in pixels.columns_mut().into_iter().zip(&channels) {
            let stream = rig.device.stream().unwrap();
            scope.spawn(move || stream.copy(&stream.upload(values).unwrap(), channel).unwrap());
        }
    });
    assert!(
        pixels
            .columns()
            .into_iter()
            .zip(&channels)
            .all(|(channel, values)| channel.iter().eq(values))
    );
    Ok(())
}

fn shared_data_and_many_dimensions_are_handled(rig: &Rig) -> Result<()> {
    let original = Array2::<u8>::zeros((6, 8)).into_shared();
    let mut part = original.clone().slice_move(s![..;3, ..;-4]);
    rig.stream.copy(&rig.stream.upload(&[1, 2, 3, 4])?, &mut part)?;
    assert_eq!((part.into_owned(), original.sum()), (ndarray::array![[1, 2], [3, 4]], 0));

    assert_eq!(rig.stream.upload(ArrayD::<u8>::zeros(&[2; 8][..]).t())?.len(), 256);
    assert_error!(
        rig.stream.upload(&ArrayD::<u8>::zeros(&[2; 9][..])),
        InvalidLayout,
        "9 dimensions"
    );
    Ok(())
}
