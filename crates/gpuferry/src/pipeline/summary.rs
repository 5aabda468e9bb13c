//! What a run reports.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::chunk_layout::ChunkLayout;
use crate::backend::Direction;
use crate::route::Route;

/// What a [`Pipeline`](crate::Pipeline) or a [`FramePipeline`](crate::FramePipeline) chose, and how long it took.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PipelineSummary {
    /// The rows in all.
    pub rows: usize,
    /// The number of chunks, and so of calls to the closure.
    pub chunks: usize,
    /// The rows in the longest chunk.
    pub chunk_rows: usize,
    /// The most chunks that were on the device at once.
    pub depth: usize,
    /// The device memory that it used.
    pub device_bytes: usize,
    /// The route of each operand, in the order in which they were added. For frames, those of the
    /// last one and of its result.
    pub routes: Vec<Route>,
    /// Staging could not pin its slots, so the run was slower than it could be.
    pub pinning_refused: bool,
    /// Staging could not start all of its threads, with the same effect.
    pub threads_refused: bool,
    /// The bytes that went to the device, halos included.
    pub bytes_uploaded: usize,
    /// The bytes that came back.
    pub bytes_downloaded: usize,
    /// The length of the call to `run`, by the host's clock.
    pub elapsed: Duration,
}

impl PipelineSummary {
    pub(super) fn empty() -> Self {
        Self {
            rows: 0,
            chunks: 0,
            chunk_rows: 0,
            depth: 0,
            device_bytes: 0,
            routes: Vec::new(),
            pinning_refused: false,
            threads_refused: false,
            bytes_uploaded: 0,
            bytes_downloaded: 0,
            elapsed: Duration::ZERO,
        }
    }

    /// Adds a chunk, with which `under_way` are on the device.
    pub(super) fn count(&mut self, chunk: &ChunkLayout, under_way: usize) {
        let bytes =
            |direction| chunk.copies(direction).map(|(_, copy)| copy.bytes()).sum::<usize>();
        self.rows += chunk.rows.len();
        self.chunks += 1;
        self.chunk_rows = self.chunk_rows.max(chunk.rows.len());
        self.depth = self.depth.max(under_way);
        self.routes = chunk.parts.iter().map(|part| part.operand.route).collect();
        self.bytes_uploaded += bytes(Direction::Upload);
        self.bytes_downloaded += bytes(Direction::Download);
    }
}
