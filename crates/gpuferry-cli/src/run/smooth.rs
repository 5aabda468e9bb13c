//! `smooth`: the mean of three neighbours along axis 0. Its result is checked on the host.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use gpuferry::{Chunk, Device, DeviceKind, Kernel, Pod};

use super::builtin::check_arguments;
use super::operation::{Operation, Reference};
use crate::arguments::RunArguments;
use crate::npy::{Dtype, Input, Kind};

pub const RESULT: Dtype = Dtype { kind: Kind::Float, size: 4 };

struct Smooth<F> {
    kernel: Kernel,
    stencil: Stencil,
    /// The mean for an element of the input's bytes.
    mean: F,
}

#[derive(Clone, Copy)]
struct Stencil {
    row_len: usize,
    /// The numbers in an element, of which the first counts.
    parts: usize,
    element_bytes: usize,
}

pub fn load(
    device: &Device,
    arguments: &RunArguments,
    inputs: &[Input],
) -> Result<Box<dyn Operation>> {
    check_arguments("smooth", 1, arguments, inputs)?;
    ensure!(
        arguments.out_dtype.is_none_or(|wanted| wanted == RESULT),
        "smooth gives {RESULT}; leave --out-dtype out, or write a kernel that converts"
    );
    let (dtype, shape) = (inputs[0].header.dtype, &inputs[0].header.shape);
    let parts = if dtype.kind == Kind::Complex { 2 } else { 1 };
    let stencil =
        Stencil { row_len: shape.iter().skip(1).product(), parts, element_bytes: dtype.size };
    macro_rules! of {
        ($number:ident) => {
            boxed(device, concat!("smooth_", stringify!($number)), stencil, |x: $number| x as f64)
        };
    }
    let operation = match (dtype.kind, dtype.size / parts) {
        (Kind::Unsigned, 1) => of!(u8),
        (Kind::Signed, 1) => of!(i8),
        (Kind::Unsigned, 2) => of!(u16),
        (Kind::Signed, 2) => of!(i16),
        (Kind::Unsigned, 4) => of!(u32),
        (Kind::Signed, 4) => of!(i32),
        (Kind::Unsigned, 8) => of!(u64),
        (Kind::Signed, 8) => of!(i64),
        (Kind::Float | Kind::Complex, 4) => of!(f32),
        (Kind::Float | Kind::Complex, 8) => of!(f64),
        _ => bail!(
            "smooth takes integers, f4, f8, c8 and c16, not {dtype}; convert the input with astype, or write a kernel"
        ),
    };
    if parts == 2 {
        let _ = writeln!(
            std::io::stderr(),
            "note: smooth takes the real parts of {dtype}, as astype does"
        );
    }
    operation
}

fn boxed<T: Pod>(
    device: &Device,
    name: &str,
    stencil: Stencil,
    widen: impl Fn(T) -> f64 + Copy + Send + Sync + 'static,
) -> Result<Box<dyn Operation>> {
    let Stencil { row_len, parts, element_bytes } = stencil;
    let mean = move |input: &[u8], own: usize| {
        let before = own.checked_sub(row_len).unwrap_or(own);
        let after = if (own + row_len) * element_bytes < input.len() { own + row_len } else { own };
        let [a, b, c] =
            [before, own, after].map(|at| widen(bytemuck::cast_slice(input)[at * parts]));
        ((a + b + c) / 3.0) as f32
    };
    let kernel = match device.info().kind {
        DeviceKind::Cuda => device.load_ptx(include_str!("smooth.ptx"))?.kernel(name)?,
        _ => Kernel::from_fn(name, move |call| {
            let (input, first) = (call.read(0)?, call.value::<u64>(3)? as usize);
            (first..).zip(call.write(1)?).for_each(|(own, result)| *result = mean(input, own));
            Ok(())
        }),
    };
    Ok(Box::new(Smooth { kernel, stencil, mean }))
}

impl<F: Fn(&[u8], usize) -> f32> Operation for Smooth<F> {
    fn launch(&self, chunk: &Chunk<'_>) -> gpuferry::Result<()> {
        let (Stencil { row_len, parts, element_bytes }, input) =
            (self.stencil, chunk.input::<u8>(0)?);
        let out_len = chunk.rows() * row_len;
        let numbers =
            [row_len, chunk.halo_before() * row_len, parts, input.len() / element_bytes, out_len];
        let launch = chunk.stream().launch(&self.kernel).threads(out_len);
        let launch = launch.read(input).write(chunk.output::<u8>(0)?);
        // SAFETY: this is the signature in `smooth.cu`, and the lengths are those of the views.
        unsafe {
            numbers.into_iter().fold(launch, |launch, number| launch.value(number as u64)).submit()
        }
    }

    fn reference(&self) -> Option<&dyn Reference> {
        Some(self)
    }
}

impl<F: Fn(&[u8], usize) -> f32> Reference for Smooth<F> {
    fn agrees(&self, inputs: &[&[u8]], halo_before: usize, output: &[u8]) -> bool {
        (halo_before..).zip(bytemuck::cast_slice::<u8, f32>(output)).all(|(own, result)| {
            let expected = (self.mean)(inputs[0], own);
            // Processors differ in which NaN they give.
            expected.to_bits() == result.to_bits() || (expected.is_nan() && result.is_nan())
        })
    }
}
