//! One host array of a pipeline.
#![forbid(unsafe_code)]

use std::any::{TypeId, type_name};

use crate::backend::Direction;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::layout::{Layout, RawArray};
use crate::route::{Route, RouteChoice};
use crate::transfer::{Endpoint, RawCopy, choose_pipelined_route};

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

#[derive(Clone, Copy, Debug)]
pub(super) struct Element {
    pub(super) id: TypeId,
    pub(super) name: &'static str,
    pub(super) bytes: usize,
}

#[derive(Debug)]
pub(super) struct Operand {
    pub(super) role: Role,
    pub(super) element: Element,
    pub(super) len: usize,
    /// The extent of its first axis, if it has a shape.
    pub(super) rows: Option<usize>,
    /// Its elements' way into packed memory, in row-major order. An output goes the other way.
    pub(super) upload: RawCopy,
    pub(super) route: Route,
}

impl Operand {
    pub(super) fn new<T: 'static>(role: Role, memory: &Endpoint<'_>) -> Result<Self> {
        if memory.is_tracked() {
            let problem = format!(
                "an {} is device memory or lent to a scope; pass host memory, and use device buffers in the closure",
                role.name()
            );
            return Err(Error::invalid("pipeline", problem));
        }
        let mut upload = RawCopy::between(Direction::Upload, memory, &memory.packed())?;
        // A kernel would take the GPU from the user's.
        upload.convert_on_host();
        Ok(Self {
            role,
            element: Element {
                id: TypeId::of::<T>(),
                name: type_name::<T>(),
                bytes: size_of::<T>(),
            },
            len: memory.len,
            rows: memory.rows(),
            upload,
            route: Route::Staged,
        })
    }

    /// An input of bytes that the workers read from its file.
    pub(super) fn from_file(array: &RawArray) -> Result<Self> {
        let in_memory = || Error::invalid("pipeline", "an input is in no file; pass one that is");
        let (file, offsets) = array.file_and_offsets().ok_or_else(in_memory)?;
        let operand = Self::new::<u8>(Role::Input, &raw_endpoint(&offsets, Role::Input)?)?;
        Ok(Self { upload: operand.upload.reading(file), ..operand })
    }

    /// The same on the best route, rather than on the one that suits any memory.
    pub(super) fn routed(self, device: &Device, choice: RouteChoice) -> Self {
        Self {
            route: choose_pipelined_route(&*device.shared.backend, &self.upload, choice),
            ..self
        }
    }
}

pub(super) fn raw_endpoint(array: &RawArray, role: Role) -> Result<Endpoint<'static>> {
    if array.is_on_device() {
        let problem = format!("a raw {} is device memory; pass host memory", role.name());
        return Err(Error::invalid("pipeline", problem));
    }
    let (Layout { bytes, .. }, start) = Layout::of_raw(array)?;
    if role.is_downloaded() {
        bytes.check_disjoint()?;
    }
    Ok(Endpoint::array(start.wrapping_add(bytes.offset), bytes))
}
