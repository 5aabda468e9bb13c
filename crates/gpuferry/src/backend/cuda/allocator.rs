//! Device memory from a stream-ordered pool of our own, whose frees don't stall the GPU, or from
//! the plain allocator where the device has no pools. The caller makes the context current.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::context::Context;
use super::driver::call;
use super::table::{self, Driver, Handle, PoolProperties};
use crate::error::Result;

/// The pool keeps at most this share of the GPU's memory idle, as other libraries need it too.
const IDLE_SHARE: usize = 16;
const MOST_IDLE: usize = 2 << 30;

pub(super) struct Allocator {
    driver: &'static Driver,
    pool: Option<Pool>,
}

struct Pool {
    handle: Handle,
    /// Carries only allocations and frees of memory whose work has ended, so it never waits.
    stream: Handle,
    idle_limit: usize,
    live_bytes: Mutex<usize>,
    unsettled_frees: AtomicBool,
}

impl Allocator {
    pub(super) fn new(context: &Context, total_memory: usize) -> Result<Self> {
        let driver = context.driver;
        let (mut handle, mut stream) = (0, 0);
        let properties = PoolProperties::on_device(context.device);
        let supported = context.attribute(table::DEVICE_MEMORY_POOLS_SUPPORTED)? != 0;
        // SAFETY: reads `properties` and writes one handle.
        let mut create = || unsafe { call!(driver, cuMemPoolCreate(&mut handle, &properties)) };
        if !supported || create().is_err() {
            return Ok(Self::without_pool(driver));
        }
        // SAFETY: writes one handle.
        unsafe {
            call!(driver, cuStreamCreateWithPriority(&mut stream, table::STREAM_NON_BLOCKING, 0))
        }?;
        let idle_limit = (total_memory / IDLE_SHARE).min(MOST_IDLE);
        Ok(Self {
            driver,
            pool: Some(Pool {
                handle,
                stream,
                idle_limit,
                live_bytes: Mutex::new(0),
                unsettled_frees: AtomicBool::new(false),
            }),
        })
    }

    pub(super) fn without_pool(driver: &'static Driver) -> Self {
        Self { driver, pool: None }
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.pool.is_some()
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        let Some(pool) = &self.pool else {
            // SAFETY: writes one address.
            unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, bytes)) }?;
            return Ok(address);
        };
        // SAFETY: writes one address; the pool and its stream live as long as the process.
        unsafe {
            call!(
                self.driver,
                cuMemAllocFromPoolAsync(&mut address, bytes, pool.handle, pool.stream)
            )
        }?;
        let settled = self.count(pool, |live| live + bytes).and_then(|()| self.settle());
        // SAFETY: nobody has seen the address.
        settled.map(|()| address).inspect_err(|_| drop(unsafe { self.free(address, bytes) }))
    }

    /// # Safety
    /// As for [`Backend::free`](crate::backend::Backend::free).
    pub(super) unsafe fn free(&self, address: usize, bytes: usize) -> Result<()> {
        let Some(pool) = &self.pool else {
            // SAFETY: the caller's promise.
            return unsafe { call!(self.driver, cuMemFree_v2(address)) };
        };
        // SAFETY: the caller's promise.
        let freed = unsafe { call!(self.driver, cuMemFreeAsync(address, pool.stream)) };
        // Unmapping takes over a millisecond a gigabyte, so the free is completed under the old
        // threshold. The driver unmaps in the next `settle`, or when somebody needs the memory.
        let freed = freed.and_then(|()| self.settle()).and(self.count(pool, |live| live - bytes));
        pool.unsettled_frees.store(true, Ordering::Release);
        freed
    }

    pub(super) fn has_unsettled_frees(&self) -> bool {
        self.pool.as_ref().is_some_and(|pool| pool.unsettled_frees.load(Ordering::Acquire))
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.settle()?;
        // SAFETY: releases only what no allocation uses.
        self.pool
            .as_ref()
            .map_or(Ok(()), |pool| unsafe { call!(self.driver, cuMemPoolTrimTo(pool.handle, 0)) })
    }

    /// Completes allocations and frees for every stream.
    pub(super) fn settle(&self) -> Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        pool.unsettled_frees.swap(false, Ordering::AcqRel);
        // SAFETY: the stream lives as long as the process.
        unsafe { call!(self.driver, cuStreamSynchronize(pool.stream)) }
    }

    /// The driver's threshold counts live memory too, so it has to follow that for the limit to
    /// apply to idle memory alone.
    fn count(&self, pool: &Pool, change: impl FnOnce(usize) -> usize) -> Result<()> {
        let mut live = pool.live_bytes.lock();
        *live = change(*live);
        let mut threshold = (*live + pool.idle_limit) as u64;
        // SAFETY: this attribute is a 64-bit integer, which the driver only reads.
        unsafe {
            call!(
                self.driver,
                cuMemPoolSetAttribute(
                    pool.handle,
                    table::POOL_RELEASE_THRESHOLD,
                    (&raw mut threshold).cast()
                )
            )
        }
    }
}
