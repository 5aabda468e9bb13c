//! Copies of owned memory of any kind, which return at once.

use bytemuck::Pod;

use super::Stream;
use super::future::CopyFuture;
use crate::error::{Error, HandoverError, Result};
use crate::memory::{BufferReference, DeviceBuffer, StableBox};
use crate::transfer::engine::JobBuilder;
use crate::transfer::{self, Endpoint, OwnedDestination, OwnedSource, Submitted};

/// A copy that has started, or the error with what was handed over for it.
type Started<B, Given = B> = Result<CopyFuture<B>, HandoverError<Given>>;

impl Stream {
    /// Takes both sides of a copy, starts it, and returns at once, even with pageable memory and a
    /// busy stream. Awaiting the result gives both back. The lengths must be equal.
    ///
    /// The copy comes after this stream's earlier work, and after the pending work on its device
    /// memory. With pageable memory it holds no place in the stream, since CUDA can't wait for work
    /// that the host has yet to do: later work doesn't wait for it, and nor does
    /// [`Stream::synchronize`]. That is safe because the future owns the operands.
    /// [`Device::synchronize`](crate::Device::synchronize) does wait for it.
    ///
    /// ```
    /// # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
    /// # let gpu = gpuferry::Device::auto()?;
    /// let stream = gpu.stream()?;
    /// let (_values, on_gpu) = stream.copy_async(vec![1, 2, 3], gpu.zeros(3)?)?.await?;
    /// let (_on_gpu, back) = stream.download_async(on_gpu)?.await?;
    /// assert_eq!(back, [1, 2, 3]);
    /// # Ok::<(), gpuferry::Error>(())
    /// # }).unwrap();
    /// ```
    #[track_caller]
    pub fn copy_async<T: Pod, S: OwnedSource<T>, D: OwnedDestination<T>>(
        &self,
        source: S,
        destination: D,
    ) -> Started<(S, D)> {
        let _origin = self.attribute();
        self.start_copy((source, destination), false, |(source, destination)| {
            Ok([source.owned_source()?, destination.owned_destination()?])
        })
    }

    /// Like [`copy_async`](Self::copy_async), into a new device buffer, in row-major order if the
    /// source has a shape. If the copy fails, the buffer that comes back is empty.
    #[track_caller]
    pub fn upload_async<T: Pod + Send + Sync, S: OwnedSource<T>>(
        &self,
        source: S,
    ) -> Started<(S, DeviceBuffer<T>), S> {
        let (pool, _origin) = (&self.device.shared.memory, self.attribute());
        let (buffer, empty) = (DeviceBuffer::empty(pool), DeviceBuffer::empty(pool));
        let started = self.start_copy((source, buffer), false, |(source, buffer)| {
            let source = source.owned_source()?;
            if source.on_device {
                let problem = "the source is device memory; allocate a buffer, and copy to it";
                return Err(Error::invalid("upload", problem));
            }
            *buffer = DeviceBuffer::unwritten(pool, source.len)?;
            Ok([source, OwnedDestination::<T>::owned_destination(buffer)?])
        });
        finished_by(started, |buffer, succeeded| {
            if !succeeded {
                *buffer = empty;
            }
        })
    }

    /// Like [`copy_async`](Self::copy_async), into a new `Vec`, in row-major order if the source has
    /// a shape. If the copy fails, the `Vec` that comes back is empty.
    #[track_caller]
    pub fn download_async<T: Pod + Send, S: OwnedSource<T>>(
        &self,
        source: S,
    ) -> Started<(S, Vec<T>), S> {
        let (mut len, _origin) = (0, self.attribute());
        let started = self.start_copy((source, Vec::new()), true, |(source, values)| {
            let source = source.owned_source()?;
            (len, *values) = (source.len, super::unwritten_vec::<T>(source.len)?);
            Ok([source, Endpoint::writing(&mut values.spare_capacity_mut()[..len])])
        });
        finished_by(started, move |values, succeeded| {
            if succeeded {
                // SAFETY: the copy has written `len` elements, and any bytes are a valid `T`.
                unsafe { values.set_len(len) };
            }
        })
    }

    /// `sides` gives the source and the destination, both borrowed from the operands.
    fn start_copy<B: Send + 'static>(
        &self,
        operands: B,
        has_fresh_pages: bool,
        sides: impl FnOnce(&mut B) -> Result<[Endpoint<'_>; 2]>,
    ) -> Started<B> {
        self.start_job(operands, |operands, job| {
            job.keep(BufferReference::new(operands.clone(), &self.device.shared.memory.releases));
            operands.with(|operands| {
                let [source, destination] = sides(operands)?;
                let transfer = self.plan(&source, &destination)?;
                let transfer = if has_fresh_pages { transfer.into_fresh_pages() } else { transfer };
                // SAFETY: the job keeps the box alive, and the future leaves its contents alone until
                // the job has an outcome. So this borrow of them lasts that long.
                unsafe { transfer::submit(&[transfer], &self.queue, true, job) }
            })
        })
    }

    /// After an error from `submit`, nothing is running.
    pub(super) fn start_job<'a, B: Send + 'static>(
        &'a self,
        operands: B,
        submit: impl FnOnce(&StableBox<B>, JobBuilder<'a>) -> Result<Submitted>,
    ) -> Started<B> {
        let (shared, operands) = (&self.device.shared, StableBox::new(operands));
        let submitted = self.queue.enter().and_then(|_| {
            shared.memory.release_user_buffers();
            submit(&operands, JobBuilder::background(&shared.engine, self.queue.key())?)
        });
        match submitted {
            Ok(Submitted { job, fence, report }) => Ok(CopyFuture {
                operands: Some(operands),
                job: Ok(job),
                fence,
                report,
                tag: self.tag.clone(),
                finish: None,
            }),
            Err(error) => Err(HandoverError { error, buffer: Some(operands.take()) }),
        }
    }
}

/// For a copy into new memory: `finish` sees that before the user does, who gets none after an error
/// at the start.
fn finished_by<S, D>(
    started: Started<(S, D)>,
    finish: impl FnOnce(&mut D, bool) + Send + Sync + 'static,
) -> Started<(S, D), S> {
    match started {
        Ok(future) => Ok(CopyFuture {
            finish: Some(Box::new(|(_, new), succeeded| finish(new, succeeded))),
            ..future
        }),
        Err(HandoverError { error, buffer }) => {
            Err(HandoverError { error, buffer: buffer.map(|(source, _)| source) })
        }
    }
}
