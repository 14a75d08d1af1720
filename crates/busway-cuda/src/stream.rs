//! Streams, and graph capture on them.

use std::{marker::PhantomData, ptr};

use crate::{
    Context, Error, PrimaryContext, Result, call, query,
    sys::{
        CUgreenCtx, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode, CUstreamCaptureStatus,
    },
};

/// A borrowed stream, which its owner keeps alive for `'a`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StreamRef<'a>(CUstream, PhantomData<&'a ()>);

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for StreamRef<'_> {}
// SAFETY: as above.
unsafe impl Sync for StreamRef<'_> {}

impl StreamRef<'_> {
    /// The current context's default stream, which is ordered against all its blocking streams.
    pub const LEGACY: Self = Self(ptr::without_provenance_mut(1), PhantomData);
    /// The calling thread's default stream.
    pub const PER_THREAD: Self = Self(ptr::without_provenance_mut(2), PhantomData);

    /// # Safety
    /// `raw` must be null, for the legacy stream, or a stream that outlives the result.
    pub unsafe fn from_raw(raw: CUstream) -> Self {
        if raw.is_null() { Self::LEGACY } else { Self(raw, PhantomData) }
    }

    pub fn as_raw(self) -> CUstream {
        self.0
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.0)) }
    }

    /// Whether all of the stream's work has finished.
    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { call!(cuStreamQuery(self.0)) } {
            Err(Error::Call { code: CUresult::CUDA_ERROR_NOT_READY, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    pub fn context(self) -> Result<Option<Context>> {
        // SAFETY: the stream is alive.
        unsafe { query!(|out| cuStreamGetCtx(self.0, out)) }.map(Context::from_raw)
    }

    /// Whether work put on this stream would become part of a graph, or break one.
    pub fn is_capturing(self) -> Result<bool> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive.
        match unsafe { call!(cuStreamIsCapturing(self.0, &mut status)) } {
            Err(Error::Call { code: CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, .. }) => Ok(true),
            result => result.map(|()| status != none),
        }
    }

    /// Whether the stream belongs to a green context, which has only some of the GPU's
    /// multiprocessors.
    pub fn is_green(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let green: Result<CUgreenCtx> = unsafe { query!(|out| cuStreamGetGreenCtx(self.0, out)) };
        match green {
            Err(Error::OldDriver(_)) => Ok(false),
            result => result.map(|green| !green.is_null()),
        }
    }
}

/// An owned, non-blocking stream, which does not synchronise with the legacy default stream.
#[derive(Debug)]
pub struct Stream<'c>(StreamRef<'c>);

impl<'c> Stream<'c> {
    pub fn new(context: &'c PrimaryContext) -> Result<Self> {
        let _current = context.enter()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: the only pointer is to a local.
        let raw = unsafe { query!(|out| cuStreamCreate(out, flags)) }?;
        Ok(Self(StreamRef(raw, PhantomData)))
    }

    pub fn handle(&self) -> StreamRef<'_> {
        self.0
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        // SAFETY: we own the stream, and its context outlives it.
        let _ = unsafe { call!(cuStreamDestroy_v2(self.0.0)) };
    }
}

/// Puts the thread in relaxed capture mode until dropped, so that its calls cannot invalidate a
/// graph that another stream is capturing.
#[must_use]
pub struct RelaxedCapture(CUstreamCaptureMode, PhantomData<*const ()>);

impl RelaxedCapture {
    pub fn enter() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the only pointer is to a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode, PhantomData))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the only pointer is to our field.
        let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}
