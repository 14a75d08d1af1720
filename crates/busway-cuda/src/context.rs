//! CUDA contexts, and guards that make one current.

use std::{marker::PhantomData, ops::Deref, ptr};

use busway_host::fork;

use crate::{
    Device, Error, Result, call, query,
    sys::{CUcontext, CUctx_flags},
};

/// A borrowed context handle. The driver validates it on each use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Context(CUcontext);

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn from_raw(raw: CUcontext) -> Option<Self> {
        (!raw.is_null()).then_some(Self(raw))
    }

    pub fn as_raw(self) -> CUcontext {
        self.0
    }

    /// Returns the calling thread's current context.
    pub fn current() -> Result<Option<Self>> {
        // SAFETY: the only pointer is to a local.
        unsafe { query!(|out| cuCtxGetCurrent(out)) }.map(Self::from_raw)
    }

    /// Makes this context current until the guard drops.
    pub fn enter(self) -> Result<ContextGuard> {
        // SAFETY: the handle came from the driver.
        unsafe { call!(cuCtxPushCurrent_v2(self.0)) }?;
        Ok(ContextGuard(PhantomData))
    }

    /// Returns an ID that is unique within the process. Handles are not, since the driver reuses
    /// them.
    pub fn id(self) -> Result<u64> {
        // SAFETY: the handle came from the driver.
        unsafe { query!(|out| cuCtxGetId(self.0, out)) }
    }

    pub fn device(self) -> Result<Device> {
        let _current = self.enter()?;
        Self::current_device()
    }

    /// Returns the GPU of the calling thread's current context.
    pub fn current_device() -> Result<Device> {
        // SAFETY: the only pointer is to a local.
        unsafe { query!(|out| cuCtxGetDevice(out)) }.map(Device)
    }

    /// Whether the program asked for its threads to sleep, not spin, while they wait for the GPU.
    pub fn sleeps_while_waiting(self) -> Result<bool> {
        let _current = self.enter()?;
        // SAFETY: the only pointer is to a local.
        let flags: u32 = unsafe { query!(|out| cuCtxGetFlags(out)) }?;
        Ok(flags & CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC.0 != 0)
    }

    /// Waits for the work on all of the context's streams.
    pub fn synchronize(self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Returns the free device memory in bytes.
    pub fn free_memory(self) -> Result<usize> {
        let _current = self.enter()?;
        let mut total = 0;
        // SAFETY: both pointers are to locals.
        unsafe { query!(|out| cuMemGetInfo_v2(out, &mut total)) }
    }
}

/// Restores the thread's previous context when dropped.
#[must_use]
pub struct ContextGuard(PhantomData<*const ()>);

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: pops what `enter` pushed on this thread.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
    }
}

/// A retained primary context, which is the context that the CUDA runtime uses for a GPU.
#[derive(Debug)]
pub struct PrimaryContext {
    context: Context,
    device: Device,
}

impl PrimaryContext {
    pub fn retain(device: Device) -> Result<Self> {
        fork::watch();
        // SAFETY: the only pointer is to a local.
        let raw = unsafe { query!(|out| cuDevicePrimaryCtxRetain(out, device.0)) }?;
        Ok(Self { context: Context(raw), device })
    }

    /// Like [`retain`](Self::retain), but only if the context is already active.
    pub fn if_active(device: Device) -> Result<Option<Self>> {
        // SAFETY: both pointers are to locals.
        let is_active: i32 =
            unsafe { query!(|out| cuDevicePrimaryCtxGetState(device.0, &mut 0, out)) }?;
        (is_active != 0).then(|| Self::retain(device)).transpose()
    }

    /// Retains the primary context that has this handle. The handle is only compared, so it may
    /// belong to a destroyed context.
    pub fn matching(context: Context) -> Result<Self> {
        for ordinal in 0..Device::count()? {
            let primary = Self::if_active(Device::get(ordinal)?)?;
            if let Some(primary) = primary.filter(|primary| primary.context == context) {
                return Ok(primary);
            }
        }
        Err(Error::NotPrimary)
    }
}

impl Deref for PrimaryContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        if !fork::is_child() {
            // SAFETY: this balances `retain`.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device.0)) };
        }
    }
}
