//! What `run` needs of a kernel.

use gpuferry::Chunk;

/// A kernel, over operands that are plain bytes.
pub trait Operation {
    fn launch(&self, chunk: &Chunk<'_>) -> gpuferry::Result<()>;

    /// `None` if nothing says what its result should be.
    fn reference(&self) -> Option<&dyn Reference>;
}

/// The same computation on the host.
pub trait Reference {
    /// Whether `output` is right. The inputs have a halo, with `halo_before` elements at their front.
    fn agrees(&self, inputs: &[&[u8]], halo_before: usize, output: &[u8]) -> bool;
}
