//! `add` and `copy`. Their results are checked on the host.

use anyhow::{Result, bail, ensure};
use gpuferry::{AddKernel, Addable, Chunk, CopyKernel, Device};

use super::operation::{Operation, Reference};
use crate::arguments::RunArguments;
use crate::npy::{Input, Kind};

pub fn copy(
    device: &Device,
    arguments: &RunArguments,
    inputs: &[Input],
) -> Result<Box<dyn Operation>> {
    check_elementwise("copy", 1, arguments, inputs)?;
    Ok(Box::new(CopyKernel::new(device)?))
}

pub fn add(
    device: &Device,
    arguments: &RunArguments,
    inputs: &[Input],
) -> Result<Box<dyn Operation>> {
    fn boxed<T: Addable>(
        device: &Device,
        is_sum: impl Fn(T, T, T) -> bool + 'static,
    ) -> Result<Box<dyn Operation>> {
        Ok(Box::new(Add { kernel: AddKernel::new(device)?, is_sum }))
    }
    check_elementwise("add", 2, arguments, inputs)?;
    let [a, b] = [0, 1].map(|index| (inputs[index].path.display(), inputs[index].header.dtype));
    ensure!(
        a.1 == b.1,
        "add needs inputs of one type, but {} holds {} and {} holds {}; convert one with astype",
        a.0,
        a.1,
        b.0,
        b.1
    );

    // Signed sums wrap to the same bits as unsigned ones, and complex numbers add part by part.
    // Processors differ in which NaN they give.
    match (a.1.kind, a.1.size) {
        (Kind::Signed | Kind::Unsigned, 1) => {
            boxed(device, |a: u8, b, sum| a.wrapping_add(b) == sum)
        }
        (Kind::Signed | Kind::Unsigned, 2) => {
            boxed(device, |a: u16, b, sum| a.wrapping_add(b) == sum)
        }
        (Kind::Signed | Kind::Unsigned, 4) => {
            boxed(device, |a: u32, b, sum| a.wrapping_add(b) == sum)
        }
        (Kind::Signed | Kind::Unsigned, 8) => {
            boxed(device, |a: u64, b, sum| a.wrapping_add(b) == sum)
        }
        (Kind::Float, 4) | (Kind::Complex, 8) => boxed(device, |a: f32, b, sum| {
            ((a + b).to_bits() == sum.to_bits()) | ((a + b).is_nan() & sum.is_nan())
        }),
        (Kind::Float, 8) | (Kind::Complex, 16) => boxed(device, |a: f64, b, sum| {
            ((a + b).to_bits() == sum.to_bits()) | ((a + b).is_nan() & sum.is_nan())
        }),
        _ => bail!(
            "add takes integers, f4, f8, c8 and c16, not {}; convert the inputs with astype, or write a kernel",
            a.1
        ),
    }
}

pub fn check_arguments(
    name: &str,
    count: usize,
    arguments: &RunArguments,
    inputs: &[Input],
) -> Result<()> {
    ensure!(
        inputs.len() == count,
        "{name} takes {count} input{}, not {}; pass exactly that many",
        if count == 1 { "" } else { "s" },
        inputs.len()
    );
    ensure!(
        arguments.entry.is_none()
            && arguments.scalars.is_empty()
            && arguments.include_paths.is_empty(),
        "--entry, --arg and -I are for kernels of your own; leave them out for {name}"
    );
    Ok(())
}

fn check_elementwise(
    name: &str,
    count: usize,
    arguments: &RunArguments,
    inputs: &[Input],
) -> Result<()> {
    check_arguments(name, count, arguments, inputs)?;
    ensure!(arguments.halo.unwrap_or(0) == 0, "{name} reads no neighbours; leave --halo out");
    let dtype = inputs[0].header.dtype;
    ensure!(
        arguments.out_dtype.is_none_or(|wanted| wanted == dtype),
        "{name} keeps its input's type, {dtype}; leave --out-dtype out, or write a kernel that converts"
    );
    Ok(())
}

impl Operation for CopyKernel {
    fn launch(&self, chunk: &Chunk<'_>) -> gpuferry::Result<()> {
        self.launch(chunk)
    }

    fn reference(&self) -> Option<&dyn Reference> {
        Some(self)
    }
}

impl Reference for CopyKernel {
    fn agrees(&self, inputs: &[&[u8]], _halo_before: usize, output: &[u8]) -> bool {
        inputs[0] == output
    }
}

struct Add<T, F> {
    kernel: AddKernel<T>,
    is_sum: F,
}

impl<T: Addable, F: Fn(T, T, T) -> bool> Operation for Add<T, F> {
    fn launch(&self, chunk: &Chunk<'_>) -> gpuferry::Result<()> {
        let (a, b) = (chunk.input::<u8>(0)?.cast()?, chunk.input::<u8>(1)?.cast()?);
        self.kernel.launch_on(chunk.stream(), a, b, chunk.output::<u8>(0)?.cast_mut()?)
    }

    fn reference(&self) -> Option<&dyn Reference> {
        Some(self)
    }
}

impl<T: Addable, F: Fn(T, T, T) -> bool> Reference for Add<T, F> {
    fn agrees(&self, inputs: &[&[u8]], _halo_before: usize, output: &[u8]) -> bool {
        let [a, b, sums] = [inputs[0], inputs[1], output].map(bytemuck::cast_slice::<u8, T>);
        // No early exit, so that the loop is vectorised.
        a.iter()
            .zip(b)
            .zip(sums)
            .fold(true, |right, ((&a, &b), &sum)| right & (self.is_sum)(a, b, sum))
    }
}
