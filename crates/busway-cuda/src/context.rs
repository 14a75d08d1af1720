//! Contexts, and making one current.

use std::{marker::PhantomData, ops::Deref, ptr};

use crate::{
    Device, Error, Result, call, query,
    sys::{CUcontext, CUctx_flags},
};

/// A context that something else keeps alive. The driver checks the handle on each use.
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

    /// This thread's context.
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

    /// A number that no other context of the process has had; handles are reused.
    pub fn id(self) -> Result<u64> {
        // SAFETY: the handle came from the driver.
        unsafe { query!(|out| cuCtxGetId(self.0, out)) }
    }

    pub fn device(self) -> Result<Device> {
        let _current = self.enter()?;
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

    /// Waits for the work on all its streams.
    pub fn synchronize(self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Bytes of device memory that are free.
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

/// Keeps a GPU's primary context, the one that the CUDA runtime uses, alive.
#[derive(Debug)]
pub struct PrimaryContext {
    context: Context,
    device: Device,
}

impl PrimaryContext {
    pub fn retain(device: Device) -> Result<Self> {
        // SAFETY: the only pointer is to a local.
        let raw = unsafe { query!(|out| cuDevicePrimaryCtxRetain(out, device.0)) }?;
        Ok(Self { context: Context(raw), device })
    }

    /// As [`retain`](Self::retain), if something else has started the context.
    pub fn if_active(device: Device) -> Result<Option<Self>> {
        // SAFETY: both pointers are to locals.
        let is_active: i32 =
            unsafe { query!(|out| cuDevicePrimaryCtxGetState(device.0, &mut 0, out)) }?;
        (is_active != 0).then(|| Self::retain(device)).transpose()
    }

    /// Retains the primary context that has this handle. The handle is only compared, so it may be
    /// that of a context which has ended.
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
        // SAFETY: balances `retain`.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device.0)) };
    }
}
