//! One host array of a pipeline.
#![forbid(unsafe_code)]

use std::any::{TypeId, type_name};

use crate::backend::Backend;
use crate::transfer::{Route, RouteChoice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Input,
    Output,
    InPlace,
}

impl Role {
    pub(super) fn is_uploaded(self) -> bool {
        self != Self::Output
    }

    pub(super) fn is_downloaded(self) -> bool {
        self != Self::Input
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::InPlace => "in-place operand",
        }
    }
}

#[derive(Debug)]
pub(super) struct Operand {
    pub(super) role: Role,
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) element_bytes: usize,
    pub(super) element_type: TypeId,
    pub(super) element_name: &'static str,
}

impl Operand {
    pub(super) fn new<T: 'static>(role: Role, values: *const [T]) -> Self {
        Self {
            role,
            address: values.expose_provenance(),
            len: values.len(),
            element_bytes: size_of::<T>(),
            element_type: TypeId::of::<T>(),
            element_name: type_name::<T>(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * self.element_bytes
    }

    /// One route serves all its chunks, and both directions. Even a small operand is staged, since
    /// the driver's route would hold the calling thread until each chunk's kernel has ended.
    pub(super) fn route(&self, choice: RouteChoice, backend: &dyn Backend) -> Route {
        let for_ordinary =
            if choice == RouteChoice::Driver { Route::Driver } else { Route::Staged };
        match self.bytes() {
            0 => Route::Pinned,
            bytes => Route::of(backend.host_kind(self.address, bytes), for_ordinary),
        }
    }
}
