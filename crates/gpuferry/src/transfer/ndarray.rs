//! The arrays and views of `ndarray` as sources and destinations.
#![forbid(unsafe_code)]

use bytemuck::Pod;
use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayViewMut, Data, DataMut, Dimension};

use super::endpoint::{Destination, Endpoint, Source};
use super::owned::{OwnedDestination, OwnedSource};
use crate::error::Result;
use crate::layout::Layout;

fn reading<T, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Endpoint<'_>> {
    let layout = Layout::<T>::with_element_strides(array.shape(), array.strides())?;
    Ok(Endpoint::array(array.as_ptr().expose_provenance(), layout.bytes))
}

/// An array that shared its data has its own by now, as that is what `&mut ArrayRef` takes.
fn writing<T, D: Dimension>(array: &mut ArrayRef<T, D>) -> Result<Endpoint<'_>> {
    let layout = Layout::<T>::with_element_strides(array.shape(), array.strides())?;
    layout.bytes.check_disjoint()?;
    Ok(Endpoint::array(array.as_mut_ptr().expose_provenance(), layout.bytes))
}

macro_rules! array_endpoints {
    ($side:ident($receiver:ty) by $describe:ident: $($array:ty $(where S: $data:ident)?),*) => {$(
        impl<'host, 'borrow: 'host, T: Pod, D: Dimension $(, S: $data<Elem = T>)?> $side<'host, T> for $array {
            fn endpoint(self: $receiver) -> Result<Endpoint<'_>> {
                $describe(self)
            }
        }
    )*};
}
array_endpoints!(Source(&Self) by reading:
    ArrayView<'borrow, T, D>, &'borrow ArrayRef<T, D>, &'borrow ArrayBase<S, D> where S: Data);
array_endpoints!(Destination(&mut Self) by writing:
    ArrayViewMut<'borrow, T, D>, &'borrow mut ArrayRef<T, D>, &'borrow mut ArrayBase<S, D> where S: DataMut);

impl<T: Pod, D: Dimension + 'static, S: Data<Elem = T> + Send + 'static> OwnedSource<T>
    for ArrayBase<S, D>
{
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        reading(self)
    }
}

impl<T: Pod, D: Dimension + 'static, S: DataMut<Elem = T> + Send + 'static> OwnedDestination<T>
    for ArrayBase<S, D>
{
    fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
        writing(self)
    }
}
