//! The driver's entry points and constants. Symbols are looked up by their versioned names, whose
//! signatures never change, and each required one exists in CUDA 12.0.
#![allow(non_snake_case, reason = "the names are the driver's")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

pub(super) type Status = c_int;
/// Any of the driver's opaque pointers, a device address, or a host address that it keeps.
pub(super) type Handle = usize;

const _: () = assert!(size_of::<Handle>() == 8, "CUDA needs a 64-bit target");

pub(super) const SUCCESS: Status = 0;
pub(super) const INVALID_VALUE: Status = 1;
pub(super) const OUT_OF_MEMORY: Status = 2;
pub(super) const NOT_INITIALIZED: Status = 3;
pub(super) const STUB_LIBRARY: Status = 34;
pub(super) const NO_DEVICE: Status = 100;
pub(super) const UNSUPPORTED_PTX_VERSION: Status = 222;
pub(super) const NOT_FOUND: Status = 500;
pub(super) const NOT_READY: Status = 600;
pub(super) const ALREADY_REGISTERED: Status = 712;
pub(super) const CAPTURE_IMPLICIT: Status = 906;
/// After one of these the context runs nothing more. `cuda.h` says so of most. We assume it of a
/// driver that is shutting down (4), a destroyed context (709) and hardware errors (214, 220).
pub(super) const STICKY: &[Status] =
    &[4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

pub(super) const DEVICE_TEXTURE_ALIGNMENT: c_int = 14;
pub(super) const DEVICE_CONCURRENT_KERNELS: c_int = 31;
pub(super) const DEVICE_ASYNC_ENGINE_COUNT: c_int = 40;
pub(super) const DEVICE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub(super) const DEVICE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub(super) const DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
pub(super) const DEVICE_MEMORY_POOLS_SUPPORTED: c_int = 115;

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const HOST_REGISTER_PORTABLE: c_uint = 1;
pub(super) const HOST_REGISTER_READ_ONLY: c_uint = 8;
pub(super) const POINTER_CONTEXT: c_int = 1;
pub(super) const POINTER_MEMORY_TYPE: c_int = 2;
pub(super) const POINTER_DEVICE_POINTER: c_int = 3;
pub(super) const POINTER_BUFFER_ID: c_int = 7;
pub(super) const POINTER_IS_MANAGED: c_int = 8;
pub(super) const POINTER_DEVICE_ORDINAL: c_int = 9;
pub(super) const POINTER_RANGE_START_ADDR: c_int = 11;
pub(super) const POINTER_RANGE_SIZE: c_int = 12;
pub(super) const POINTER_ACCESS_FLAGS: c_int = 16;
pub(super) const POINTER_MAPPING_SIZE: c_int = 18;
pub(super) const POINTER_MAPPING_BASE_ADDR: c_int = 19;
pub(super) const POINTER_ACCESS_FLAG_READ: c_uint = 1;
pub(super) const POINTER_ACCESS_FLAG_READWRITE: c_uint = 3;
pub(super) const MEMORY_TYPE_HOST: c_uint = 1;
pub(super) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(super) const MEMORY_TYPE_UNIFIED: c_uint = 4;
pub(super) const POOL_RELEASE_THRESHOLD: c_int = 4;
pub(super) const JIT_ERROR_LOG_BUFFER: c_int = 5;
pub(super) const JIT_ERROR_LOG_BUFFER_SIZE_BYTES: c_int = 6;
pub(super) const FUNCTION_MAX_THREADS_PER_BLOCK: c_int = 0;
pub(super) const FUNCTION_SHARED_SIZE_BYTES: c_int = 1;
pub(super) const FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;

/// `CUmemPoolProps`. Later drivers gave meanings to the reserved bytes; zero is their default.
#[repr(C)]
pub(super) struct PoolProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location_type: c_int,
    location_id: c_int,
    security_attributes: usize,
    reserved: [u8; 64],
}

impl PoolProperties {
    pub(super) fn on_device(device: c_int) -> Self {
        const ALLOCATION_PINNED: c_int = 1;
        const LOCATION_DEVICE: c_int = 1;
        Self {
            allocation_type: ALLOCATION_PINNED,
            handle_types: 0,
            location_type: LOCATION_DEVICE,
            location_id: device,
            security_attributes: 0,
            reserved: [0; 64],
        }
    }
}

/// `CUDA_MEMCPY2D`: the source, the destination, the width in bytes and the height.
#[repr(C)]
pub(super) struct Copy2D {
    pub(super) sides: [Side2D; 2],
    pub(super) extents: [usize; 2],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Side2D {
    pub(super) origin: [usize; 2],
    pub(super) memory_type: c_uint,
    pub(super) host: Handle,
    pub(super) device: Handle,
    pub(super) array: Handle,
    pub(super) pitch: usize,
}

/// `CUDA_MEMCPY3D`, likewise, with the depth.
#[repr(C)]
pub(super) struct Copy3D {
    pub(super) sides: [Side3D; 2],
    pub(super) extents: [usize; 3],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Side3D {
    pub(super) origin: [usize; 3],
    pub(super) level_of_detail: usize,
    pub(super) memory_type: c_uint,
    pub(super) host: Handle,
    pub(super) device: Handle,
    pub(super) array: Handle,
    pub(super) reserved: usize,
    pub(super) pitch: usize,
    pub(super) height: usize,
}

/// Declares a struct of C functions that return a status, and a loader for it.
macro_rules! entry_points {
    ($table:ident {
        $($name:ident($($parameter:ty),*);)*
    } optional {
        $($optional:ident($($optional_parameter:ty),*);)*
    }) => {
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
            $(pub(super) $optional: Option<unsafe extern "C" fn($($optional_parameter),*) -> c_int>,)*
            _library: $crate::host::symbols::Symbols,
        }

        impl $table {
            /// The error is the name of a missing symbol.
            ///
            /// # Safety
            /// The library's symbols have the signatures declared here.
            pub(super) unsafe fn load(library: Library) -> Result<Self, &'static str> {
                let library = $crate::host::symbols::Symbols::of(library);
                // SAFETY: the caller vouches for the types, and `Self` keeps the library loaded.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name)).ok_or(stringify!($name))?,)*
                        $($optional: library.function(stringify!($optional)),)*
                        _library: library,
                    })
                }
            }
        }
    };
}
pub(super) use entry_points;

entry_points!(Driver {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxGetId(Handle, *mut usize);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    cuStreamDestroy_v2(Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamGetFlags(Handle, *mut c_uint);
    cuStreamGetPriority(Handle, *mut c_int);
    cuStreamIsCapturing(Handle, *mut c_int);
    cuStreamQuery(Handle);
    cuStreamAddCallback(Handle, unsafe extern "C" fn(Handle, Status, *mut c_void), *mut c_void, c_uint);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut Handle, usize);
    cuMemFree_v2(Handle);
    cuMemPoolCreate(*mut Handle, *const PoolProperties);
    cuMemPoolSetAttribute(Handle, c_int, *mut c_void);
    cuMemPoolTrimTo(Handle, usize);
    cuMemAllocFromPoolAsync(*mut Handle, usize, Handle, Handle);
    cuMemFreeAsync(Handle, Handle);
    cuMemHostRegister_v2(Handle, usize, c_uint);
    cuMemHostUnregister(Handle);
    cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, Handle);
    cuMemcpyAsync(Handle, Handle, usize, Handle);
    cuMemcpyHtoDAsync_v2(Handle, Handle, usize, Handle);
    cuMemcpyDtoHAsync_v2(Handle, Handle, usize, Handle);
    cuMemcpyDtoDAsync_v2(Handle, Handle, usize, Handle);
    cuMemcpy2DAsync_v2(*const Copy2D, Handle);
    cuMemcpy3DAsync_v2(*const Copy3D, Handle);
    cuMemsetD8Async(Handle, u8, usize, Handle);
    cuMemsetD32Async(Handle, c_uint, usize, Handle);
    cuModuleLoadDataEx(*mut Handle, *const c_void, c_uint, *mut c_int, *mut *mut c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut c_int, c_int, Handle);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void);
} optional {
    // CUDA 12.3 and later.
    cuFuncGetName(*mut *const c_char, Handle);
    cuKernelGetName(*mut *const c_char, Handle);
    // CUDA 12.4 and later.
    cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize);
    cuStreamGetGreenCtx(Handle, *mut Handle);
    // CUDA 12.5 and later.
    cuCtxRecordEvent(Handle, Handle);
});
