//! A change of type within a copy.

use super::side::Side;
use crate::element::ElementType;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Conversion {
    /// By [`Side`]. They differ.
    pub(crate) types: [ElementType; 2],
    /// Whether each side's elements have their bytes in reverse order.
    pub(crate) swapped: [bool; 2],
    /// The side that converts. The other one's elements are what crosses the link, what a bounce
    /// buffer holds, and what the copy's bytes count.
    pub(crate) side: Side,
}

impl Conversion {
    /// That of a copy whose sides may each hold one type and be taken for another. The side with
    /// the wider type converts, or else the `host`.
    pub(crate) fn between(
        stored_and_copied: [Option<[ElementType; 2]>; 2],
        swapped: [bool; 2],
        host: Side,
    ) -> Result<Option<Self>> {
        let types = match stored_and_copied {
            [None, None] => return Ok(None),
            [Some([stored, copied]), None] => [stored, copied],
            [None, Some([stored, copied])] => [copied, stored],
            [Some(_), Some(_)] => {
                return Err(Error::invalid("copy", "both sides are converted; convert only one"));
            }
        };
        let bytes = |side: Side| types[side as usize].bytes();
        let side = if bytes(host.other()) > bytes(host) { host.other() } else { host };
        Ok(Some(Self { types, swapped, side }))
    }

    #[inline]
    pub(crate) fn element_bytes(&self, side: Side) -> usize {
        self.types[side as usize].bytes()
    }

    /// The size of an element as the copy counts it.
    #[inline]
    pub(crate) fn counted_element_bytes(&self) -> usize {
        self.element_bytes(self.side.other())
    }

    /// The size on `side` of the elements that count as `bytes`.
    #[inline]
    pub(crate) fn stored_bytes(&self, side: Side, bytes: usize) -> usize {
        (bytes >> self.counted_element_bytes().ilog2()) * self.element_bytes(side)
    }

    /// The inverse of `stored_bytes`.
    #[inline]
    pub(crate) fn counted_bytes(&self, side: Side, bytes: usize) -> usize {
        (bytes >> self.element_bytes(side).ilog2()) * self.counted_element_bytes()
    }

    pub(super) fn reversed(mut self) -> Self {
        self.types.reverse();
        self.swapped.reverse();
        Self { side: self.side.other(), ..self }
    }
}
