//! The command line.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use gpuferry::DeviceSelector;

use crate::npy::{Dtype, Region};
use crate::run::Scalar;

/// Moves host memory to and from an NVIDIA GPU at the speed of the link.
#[derive(Debug, Parser)]
#[command(name = "gpuferry", version)]
pub struct Arguments {
    /// The device to use [default: $GPUFERRY_DEVICE, else auto]
    #[arg(long, global = true, value_name = "auto|cpu|N")]
    pub device: Option<DeviceSelector>,

    /// Print the report as JSON
    #[arg(long, global = true)]
    pub json: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the devices, and what each can overlap
    Info,
    /// Time c = a + b from host to host, by five routes
    Vecadd {
        /// The number of floats in each array
        #[arg(long, default_value_t = 1 << 24)]
        n: usize,
        #[command(flatten)]
        views: ViewArguments,
    },
    /// Stream .npy files through a kernel
    Run(Box<RunArguments>),
    /// Measure gpuferry beside the bare driver
    Bench {
        /// What to measure [default: everything]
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

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Suite {
    /// Plain copies of every size, from pageable and pinned memory
    Copy,
    /// Rows of every width, a crop of a volume, and a transposed matrix
    Pitched,
    /// Thousands of scattered pieces
    Gather,
    /// Priorities, urgent copies, the cost of ordering, and drops beside a long kernel
    Streams,
    /// A pipeline against the floor of its work, its chunk sizes, and the cost of tracing
    Overlap,
    /// Programs with one fault each: their verdicts, and what the advice gains
    Verdicts,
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
    pub kernel: PathBuf,

    /// The input files, all of one shape
    #[arg(required = true, value_name = "IN.npy")]
    pub inputs: Vec<PathBuf>,

    /// The file to write, which may be one of the inputs
    #[arg(short, long, value_name = "OUT.npy")]
    pub output: PathBuf,

    /// The part of each input to move, as NumPy slices it, such as '10:50,:,::2'
    #[arg(long, value_name = "SLICES", allow_hyphen_values = true)]
    pub region: Option<Region>,

    /// The rows before and after its chunk that your kernel may read, along axis 0
    #[arg(long, value_name = "N")]
    pub halo: Option<usize>,

    /// The kernel to call, if the file has several
    #[arg(long, value_name = "NAME")]
    pub entry: Option<String>,

    /// The result's type, such as f4 or uint8 [default: the first input's]
    #[arg(long, value_name = "TYPE")]
    pub out_dtype: Option<Dtype>,

    /// A scalar for the kernel, such as f4:2.5 or i8:-3; repeat it for more
    #[arg(long = "arg", value_name = "TYPE:VALUE")]
    pub scalars: Vec<Scalar>,

    /// The most device memory to use, such as 256MiB
    #[arg(long, value_name = "SIZE")]
    pub device_budget: Option<ByteSize>,

    /// The rows along axis 0 in a chunk [default: chosen from the sizes]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub chunk_rows: Option<usize>,

    #[command(flatten)]
    pub views: ViewArguments,
}
