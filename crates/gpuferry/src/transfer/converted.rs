//! Memory that a copy takes for another type.
#![forbid(unsafe_code)]

use std::marker::PhantomData;

use super::endpoint::{Destination, Endpoint, Source};
use super::owned::{OwnedDestination, OwnedSource};
use crate::element::Convertible;
use crate::error::Result;

/// Host or device memory that holds elements of type `S`, as one side of a copy whose other side
/// holds any [`Convertible`] type. The copy converts them on their way.
///
/// The narrower type crosses the link: the sending side narrows, and the receiving side widens.
///
/// | From | To | Result |
/// |---|---|---|
/// | Any type | A float | The nearest one, rounded once, with ties to even. Subnormal numbers are kept |
/// | An integer | An integer | Its low bits, as with `as` |
/// | A float | An integer | Its whole part, or the nearest limit of the type; 0 for a NaN |
/// | Any type | [`Bool`](crate::Bool) | 1 unless it is zero |
///
/// ```
/// use gpuferry::{Converted, DeviceBuffer};
///
/// # let stream = gpuferry::Device::auto()?.stream()?;
/// let floats: DeviceBuffer<f32> = stream.upload(Converted::new(&[0.5f64, 2.9, 300.0]))?;
/// let bytes: Vec<u8> = stream.download(Converted::new(&floats))?;
/// assert_eq!(bytes, [0, 2, 255]);
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Converted<M, S> {
    memory: M,
    stored: PhantomData<fn() -> S>,
}

impl<M, S> Converted<M, S> {
    /// Takes any [`Source`] or [`Destination`] of `S`; or for a future, owned memory.
    pub fn new(memory: M) -> Self {
        Self { memory, stored: PhantomData }
    }

    /// The memory that it was made of.
    pub fn into_inner(self) -> M {
        self.memory
    }
}

impl<'host, S: Convertible, T: Convertible, M: Source<'host, S>> Source<'host, T>
    for Converted<M, S>
{
    fn endpoint(&self) -> Result<Endpoint<'_>> {
        self.memory.endpoint()?.converted::<S, T>()
    }
}

impl<'host, S: Convertible, T: Convertible, M: Destination<'host, S>> Destination<'host, T>
    for Converted<M, S>
{
    fn endpoint(&mut self) -> Result<Endpoint<'_>> {
        self.memory.endpoint()?.converted::<S, T>()
    }
}

impl<S: Convertible, T: Convertible, M: OwnedSource<S>> OwnedSource<T> for Converted<M, S> {
    fn owned_source(&self) -> Result<Endpoint<'_>> {
        self.memory.owned_source()?.converted::<S, T>()
    }
}

impl<S: Convertible, T: Convertible, M: OwnedDestination<S>> OwnedDestination<T>
    for Converted<M, S>
{
    fn owned_destination(&mut self) -> Result<Endpoint<'_>> {
        self.memory.owned_destination()?.converted::<S, T>()
    }
}
