//! Rows of a table, picked by their indices.
#![forbid(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;

use super::endpoint::{Destination, Endpoint, Source};
use super::owned::{OwnedDestination, OwnedSource};
use super::strided::Strided;
use crate::error::Result;
use crate::layout::{RowIndices, invalid};

/// Rows of a table in host memory, from [`Strided::take_rows`]. A copy gathers them as a [`Source`],
/// and scatters into them as a [`Destination`]. Its other side holds them in the indices' order.
#[derive(Clone, Debug)]
pub struct IndexedRows<M, T> {
    table: Strided<M, T>,
    indices: Arc<RowIndices>,
}

impl<M, T> Strided<M, T> {
    /// The rows with these indices along the first axis. A negative index counts from the end. An
    /// index may repeat, and in a destination the last of them wins. One that is out of range gives
    /// [`Error::RowIndexOutOfRange`](crate::Error::RowIndexOutOfRange).
    ///
    /// ```
    /// use gpuferry::Layout;
    ///
    /// # let stream = gpuferry::Device::auto()?.stream()?;
    /// let (mut table, layout) = ([1, 2, 3, 4, 5, 6], Layout::contiguous([3, 2])?);
    /// let on_gpu = stream.upload(layout.over(&table).take_rows(&[-1, 0])?)?;
    /// stream.copy(&on_gpu, layout.over(&mut table).take_rows(&[0, 1])?)?;
    /// assert_eq!(table, [5, 6, 1, 2, 5, 6]);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    pub fn take_rows<I: Copy + TryInto<i128>>(self, indices: &[I]) -> Result<IndexedRows<M, T>> {
        let &table_rows = self.layout.shape().first().ok_or_else(|| {
            invalid(format_args!("a layout without axes has no rows; give it a first axis"))
        })?;
        Ok(IndexedRows { indices: Arc::new(RowIndices::new(indices, table_rows)?), table: self })
    }
}

impl<M, T> IndexedRows<M, T> {
    /// The memory of the whole table.
    pub fn into_inner(self) -> M {
        self.table.memory
    }
}

impl<'host, T: Pod, M: Source<'host, T>> Source<'host, T> for IndexedRows<M, T> {
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        self.table.endpoint()?.take_rows(&self.indices)
    }
}

impl<'host, T: Pod, M: Destination<'host, T>> Destination<'host, T> for IndexedRows<M, T> {
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        self.table.endpoint()?.take_rows(&self.indices)
    }
}

impl<T: Pod, M: OwnedSource<T>> OwnedSource<T> for IndexedRows<M, T> {
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        self.table.owned_source()?.take_rows(&self.indices)
    }
}

impl<T: Pod, M: OwnedDestination<T>> OwnedDestination<T> for IndexedRows<M, T> {
    fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
        self.table.owned_destination()?.take_rows(&self.indices)
    }
}
