//! The arrays and views of `ndarray` as sources and destinations.
#![forbid(unsafe_code)]

use bytemuck::Pod;
use ndarray::{ArrayBase, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use super::endpoint::{Destination, Endpoint, Source};
use crate::error::Result;
use crate::layout::Layout;

fn reading<T, S: Data<Elem = T>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<Endpoint<'_>> {
    let layout = Layout::<T>::with_element_strides(array.shape(), array.strides())?;
    Ok(Endpoint::array(array.as_ptr().expose_provenance(), layout.bytes))
}

fn writing<T, S: DataMut<Elem = T>, D: Dimension>(
    array: &mut ArrayBase<S, D>,
) -> Result<Endpoint<'_>> {
    // This comes first, since an array that shares its data gets its own here, with new strides.
    let address = array.as_mut_ptr().expose_provenance();
    let layout = Layout::<T>::with_element_strides(array.shape(), array.strides())?;
    layout.bytes.check_disjoint()?;
    Ok(Endpoint::array(address, layout.bytes))
}

impl<'host, 'view: 'host, T: Pod, D: Dimension> Source<'host, T> for ArrayView<'view, T, D> {
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        reading(self)
    }
}

impl<'host, 'borrow: 'host, T: Pod, S: Data<Elem = T>, D: Dimension> Source<'host, T>
    for &'borrow ArrayBase<S, D>
{
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        reading(self)
    }
}

impl<'host, 'view: 'host, T: Pod, D: Dimension> Destination<'host, T>
    for ArrayViewMut<'view, T, D>
{
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        writing(self)
    }
}

impl<'host, 'borrow: 'host, T: Pod, S: DataMut<Elem = T>, D: Dimension> Destination<'host, T>
    for &'borrow mut ArrayBase<S, D>
{
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        writing(self)
    }
}
