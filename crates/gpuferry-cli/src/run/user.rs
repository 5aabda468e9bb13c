//! A kernel from the user's `.cu` or `.ptx` file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use gpuferry::{Chunk, CudaSource, Device, DeviceKind, Kernel, Module};

use super::operation::{Operation, Reference};
use super::scalar::Scalar;
use crate::arguments::RunArguments;
use crate::npy::Input;

const HEADER: &str = include_str!("../../include/gpuferry.cuh");
const MOST_DIMENSIONS: usize = 8;

/// `gpuferry_chunk` in the header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ChunkParameter {
    len: u64,
    offset: u64,
    row_offset: u64,
    total_rows: u64,
    ndim: u64,
    shape: [u64; MOST_DIMENSIONS],
    halo_before: u64,
    halo_after: u64,
    reserved: [u64; 9],
}

struct UserKernel {
    kernel: Kernel,
    inputs: usize,
    scalars: Vec<Scalar>,
    ndim: u64,
    /// The whole array's.
    shape: [u64; MOST_DIMENSIONS],
}

pub fn load(
    device: &Device,
    arguments: &RunArguments,
    inputs: &[Input],
) -> Result<Box<dyn Operation>> {
    let (path, extents) = (&arguments.kernel, &inputs[0].header.shape);
    let module = load_module(device, path, &arguments.include_paths)?;
    ensure!(
        extents.len() <= MOST_DIMENSIONS,
        "the inputs have {} dimensions, and a kernel takes {MOST_DIMENSIONS} at most; reshape them",
        extents.len()
    );
    let kernel = match (&arguments.entry, &module.kernel_names()[..]) {
        (Some(name), _) => module.kernel(name)?,
        (None, [only]) => module.kernel(only)?,
        (None, []) => bail!("{} has no kernel; declare one as __global__", path.display()),
        (None, several) => bail!(
            "{} has the kernels {}; choose one with --entry",
            path.display(),
            several.join(", ")
        ),
    };
    let shape = std::array::from_fn(|axis| extents.get(axis).map_or(1, |&extent| extent as u64));
    Ok(Box::new(UserKernel {
        kernel,
        inputs: inputs.len(),
        scalars: arguments.scalars.clone(),
        ndim: extents.len() as u64,
        shape,
    }))
}

fn load_module(device: &Device, path: &Path, include_paths: &[PathBuf]) -> Result<Module> {
    let (name, extension) = (path.display(), path.extension().unwrap_or_default());
    ensure!(
        extension == "cu" || extension == "ptx",
        "there is no kernel `{name}`; use add, copy, smooth, or a file that ends in .cu or .ptx"
    );
    for folder in include_paths {
        ensure!(extension == "cu", "{name} is compiled already; leave -I out");
        ensure!(folder.is_dir(), "-I: there is no folder {}; check the path", folder.display());
    }
    ensure!(
        device.info().kind == DeviceKind::Cuda,
        "{name} is CUDA code, which the CPU device can't run; use a GPU (see `gpuferry info`), or the kernels add, copy and smooth"
    );
    let bytes = std::fs::read(path).with_context(|| format!("can't read {name}"))?;
    // Editors add byte-order marks, and comments come in any encoding.
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    if extension == "ptx" {
        return device.load_ptx(text).with_context(|| format!("can't load {name}"));
    }
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let source = CudaSource::new(text).name(name.to_string()).header("gpuferry.cuh", HEADER);
    let folders = [folder].into_iter().chain(include_paths.iter().map(PathBuf::as_path));
    let options = folders.map(|folder| format!("--include-path={}", folder.display()));
    Ok(device.compile(options.fold(source, CudaSource::option))?)
}

impl Operation for UserKernel {
    fn launch(&self, chunk: &Chunk<'_>) -> gpuferry::Result<()> {
        let (rows, row_offset) = (chunk.rows() as u64, chunk.row_offset() as u64);
        let row_len: u64 = self.shape[1..].iter().product();
        let mut shape = self.shape;
        shape[0] = rows;
        let parameter = ChunkParameter {
            len: rows * row_len,
            offset: row_offset * row_len,
            row_offset,
            total_rows: self.shape[0],
            ndim: self.ndim,
            shape,
            halo_before: chunk.halo_before() as u64,
            halo_after: chunk.halo_after() as u64,
            reserved: [0; 9],
        };

        let mut launch = chunk.stream().launch(&self.kernel).threads(parameter.len as usize);
        for index in 0..self.inputs {
            let input = chunk.input::<u8>(index)?;
            let row_bytes = input.len() / (chunk.halo_before() + chunk.rows() + chunk.halo_after());
            // The pipeline orders the halo before these rows too, as it is on the chunk's stream.
            launch = launch.read(input.slice(chunk.halo_before() * row_bytes..)?);
        }
        launch = launch.write(chunk.output::<u8>(0)?).value(parameter);
        launch =
            self.scalars.iter().fold(launch, |launch, Scalar(bytes)| launch.value_bytes(bytes));
        // SAFETY: the user chose to run this code, and answers for its following the header.
        unsafe { launch.submit() }
    }

    fn reference(&self) -> Option<&dyn Reference> {
        None
    }
}
