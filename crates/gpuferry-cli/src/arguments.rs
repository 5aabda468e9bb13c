//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use gpuferry::DeviceSelector;
use gpuferry_bench::Suite;

use crate::npy::{Dtype, Region};
use crate::run::Scalar;
use crate::values::{count, parsed, positive_count, size, tidy};

/// Moves host memory to and from an NVIDIA GPU at the speed of the link.
#[derive(Debug, Parser)]
#[command(name = "gpuferry", version)]
pub struct Arguments {
    /// The device to use, for all but exec [default: $GPUFERRY_DEVICE, else auto]
    #[arg(long, global = true, value_name = "auto|cpu|N", value_parser = parsed::<DeviceSelector>)]
    pub device: Option<DeviceSelector>,

    /// Print the report as JSON
    #[arg(long, global = true)]
    pub json: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run a CUDA program, unmodified, with faster copies of pageable memory
    Exec(ExecArguments),
    /// List the devices, and what each can overlap
    Info,
    /// Time c = a + b from host to host, by five routes
    Vecadd {
        /// The number of floats in each array
        #[arg(long, default_value_t = 1 << 24, value_parser = count)]
        n: usize,
        #[command(flatten)]
        views: ViewArguments,
    },
    /// Load a model from safetensors files, and say what limited the rate
    Load {
        /// A .safetensors file, an index of shards, or a model's folder
        model: PathBuf,
        #[command(flatten)]
        views: ViewArguments,
    },
    /// Stream .npy files through a kernel
    Run(Box<RunArguments>),
    /// Measure gpuferry beside the bare driver
    Bench {
        /// What to measure [default: everything]
        #[arg(ignore_case = true)]
        suite: Option<Suite>,
        /// Use smaller sizes and fewer rounds, and end within 20 seconds
        #[arg(long)]
        quick: bool,
        #[command(flatten)]
        views: ViewArguments,
    },
    /// Show a saved trace: its timelines and verdicts
    Report {
        /// What --trace, GPUFERRY_TRACE or a program wrote
        #[arg(value_name = "TRACE")]
        saved: PathBuf,
        /// Write it as one HTML page too
        #[arg(long, short = 'o', value_name = "FILE")]
        report: Option<PathBuf>,
    },
}

#[derive(Debug, Args)]
#[command(after_help = "Examples:

  gpuferry exec -- python train.py
  gpuferry exec --observe --report run.html -- ./simulation --steps 100
  set -a; eval \"$(gpuferry exec --print-env)\"; set +a")]
pub struct ExecArguments {
    /// Print no summary of the copies
    #[arg(long, short)]
    pub quiet: bool,

    /// Leave every copy to the driver, and only trace it; this implies --timeline
    #[arg(long)]
    pub observe: bool,

    /// Run nothing, and print the variables that do the same in a container or a job script
    #[arg(long, conflicts_with_all = ["program", "timeline", "report"])]
    pub print_env: bool,

    /// The program and its arguments
    #[arg(required_unless_present = "print_env", trailing_var_arg = true)]
    pub program: Vec<OsString>,

    #[command(flatten)]
    pub views: ViewArguments,
}

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Where the time went")]
pub struct ViewArguments {
    /// Print timelines and verdicts; the next two imply it
    #[arg(long)]
    pub timeline: bool,

    /// Write them as Chrome trace JSON, for Perfetto and `gpuferry report`
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// Write them as one HTML page
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

impl ViewArguments {
    pub fn are_wanted(&self) -> bool {
        self.timeline || self.trace.is_some() || self.report.is_some()
    }
}

#[derive(Debug, Args)]
#[command(after_help = "A kernel of your own, with one thread for each element:

  #include \"gpuferry.cuh\"
  __global__ void scale(const float* in, float* out, gpuferry_chunk chunk, float factor) {
      unsigned long long i = gpuferry_index();
      if (i < chunk.len) out[i] = in[i] * factor;
  }

  gpuferry run scale.cu in.npy -o out.npy --arg f4:2.5")]
pub struct RunArguments {
    /// `add`, `copy`, `smooth`, or a .cu or .ptx file
    #[arg(value_parser = PathBufValueParser::new().map(kernel))]
    pub kernel: PathBuf,

    /// The input files, all of one shape
    #[arg(required = true, value_name = "IN.npy")]
    pub inputs: Vec<PathBuf>,

    /// The file to write, which may be one of the inputs
    #[arg(short, long, value_name = "OUT.npy")]
    pub output: PathBuf,

    /// The part of each input to move, as NumPy slices it, such as '10:50,:,::2'
    #[arg(long, value_name = "SLICES", allow_hyphen_values = true, value_parser = parsed::<Region>)]
    pub region: Option<Region>,

    /// The rows before and after its chunk that your kernel may read, along axis 0
    #[arg(long, value_name = "N", value_parser = count)]
    pub halo: Option<usize>,

    /// The kernel to call, if the file has several
    #[arg(long, value_name = "NAME", value_parser = parsed::<String>)]
    pub entry: Option<String>,

    /// A folder with headers for your .cu file; repeat it for more
    #[arg(short = 'I', long = "include-path", value_name = "FOLDER")]
    pub include_paths: Vec<PathBuf>,

    /// The result's type, such as f4 or uint8 [default: the first input's]
    #[arg(long, value_name = "TYPE", value_parser = parsed::<Dtype>)]
    pub out_dtype: Option<Dtype>,

    /// A scalar for the kernel, such as f4:2.5 or i8:-3; repeat it for more
    #[arg(long = "arg", value_name = "TYPE:VALUE", value_parser = parsed::<Scalar>)]
    pub scalars: Vec<Scalar>,

    /// The most device memory to use, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub device_budget: Option<ByteSize>,

    /// The rows along axis 0 in a chunk [default: chosen from the sizes]
    #[arg(long, value_name = "N", value_parser = positive_count)]
    pub chunk_rows: Option<usize>,

    #[command(flatten)]
    pub views: ViewArguments,
}

/// A built-in kernel's name may come in any case. A file's name, which has an ending, is exact.
fn kernel(name: PathBuf) -> PathBuf {
    match name.to_str() {
        Some(text) if name.extension().is_none() => tidy(text).to_ascii_lowercase().into(),
        _ => name,
    }
}
