//! `gpuferry._native`: the library's calls on Python's arrays. The package in `python/gpuferry`
//! checks the arguments, knows the other libraries, and is the only caller.

mod adapters;
mod array;
mod copy;
mod device;
mod dlpack;
mod error;
mod event;
mod interpreter;
mod job;
mod model;
mod operand;
mod package;
mod pinned;
mod pipeline;
mod process;
mod registration;
mod results;
mod save;
mod stream;
mod structure;
mod trace;
mod upload;
mod view;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        adapters::{convert_bytes, converted, taken_rows},
        array::DeviceArray,
        copy::{copy, copy_all, queue_copy, start_copies},
        device::{Device, device_from_environment, gpu_count, parse_device},
        dlpack::import_dlpack,
        event::Event,
        job::{CompletionQueue, Job},
        model::ModelFiles,
        operand::{place_of, transposed},
        package::configure,
        pinned::PinnedMemory,
        pipeline::{Tiles, fits_pipeline},
        registration::Registration,
        results::small_results,
        save::{save, start_save},
        stream::Stream,
        trace::{Recording, Trace, has_trace_file},
        upload::{duplicate, queue_duplicates, start_upload, upload},
        view::View,
    };

    #[pymodule_export]
    const MAX_CHECKPOINT_DEPTH: usize = gpuferry::Structure::MAX_DEPTH;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        Ok(crate::process::count_forks()?)
    }
}
