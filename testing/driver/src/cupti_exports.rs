//! The functions of CUPTI's callback and activity APIs.

use std::{
    ffi::{CStr, CString, c_char},
    mem, ptr,
    sync::{LazyLock, atomic::Ordering::SeqCst},
};

use busway_cuda::cupti::{CUpti_ActivityKind as Kind, *};

use crate::{
    cupti::{LAST_CORRELATION, Record, with},
    proc_address,
    settings::setting,
};

fn function_name(id: u32) -> Option<&'static CStr> {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        proc_address::all().map(|export| CString::new(export.0).unwrap()).collect()
    });
    NAMES.get(id as usize - 1).map(CString::as_c_str)
}

macro_rules! cupti_exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            #[allow(unreachable_code)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> CUptiResult {
                // SAFETY: the caller keeps CUPTI's contract for each pointer.
                #[allow(unused_unsafe)]
                unsafe { $body };
                CUptiResult::CUPTI_SUCCESS
            }
        )*
    };
}

cupti_exports! {
    fn cuptiSubscribe(_out: *mut usize, callback: CUpti_CallbackFunc, _data: usize) {
        if setting("SUBSCRIBED").is_some() || with(|cupti| cupti.subscriber.is_some()) {
            return CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
        }
        LAST_CORRELATION.fetch_max(1, SeqCst);
        with(|cupti| cupti.subscriber = callback);
    }
    fn cuptiUnsubscribe(_subscriber: usize) { with(|cupti| cupti.subscriber = None) }
    fn cuptiGetCallbackName(_domain: u32, id: u32, out: *mut *const c_char) {
        let Some(name) = function_name(id) else { return CUptiResult::CUPTI_ERROR_INVALID_PARAMETER };
        out.write(name.as_ptr());
    }
    fn cuptiEnableCallback(enable: u32, _subscriber: usize, domain: CUpti_CallbackDomain, id: u32) {
        let is_driver = domain == CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API;
        // The real CUPTI refuses a function that is newer than the driver in this way.
        if is_driver && function_name(id) == Some(c"cuMemcpyBatchAsync_v2") {
            return CUptiResult::CUPTI_ERROR_INVALID_PARAMETER;
        }
        if let Some(name) = function_name(id).filter(|_| is_driver) {
            with(|cupti| if enable == 0 { cupti.functions.remove(name) } else { cupti.functions.insert(name) });
        }
    }
    fn cuptiActivityEnable(kind: Kind) { with(|cupti| cupti.kinds.insert(kind.0)) }
    fn cuptiActivityDisable(kind: Kind) { with(|cupti| cupti.kinds.remove(&kind.0)) }
    fn cuptiActivityRegisterTimestampCallback(clock: CUpti_TimestampCallbackFunc) { with(|cupti| cupti.clock = clock) }
    fn cuptiActivityRegisterCallbacks(buffer_requested: CUpti_BuffersCallbackRequestFunc, buffer_completed: CUpti_BuffersCallbackCompleteFunc) {
        with(|cupti| cupti.buffers = (buffer_requested, buffer_completed))
    }
    fn cuptiActivityFlushAll(_flags: u32) {
        let (records, (buffer_requested, buffer_completed)) = with(|cupti| (mem::take(&mut cupti.finished), cupti.buffers));
        let mut rest = &records[..];
        while !rest.is_empty() {
            let (mut buffer, mut size) = (ptr::null_mut(), 0);
            buffer_requested.unwrap()(&mut buffer, &mut size, &mut 0);
            let batch = rest.split_off(..rest.len().min(size / size_of::<Record>())).unwrap();
            ptr::copy(batch.as_ptr(), buffer.cast(), batch.len());
            buffer_completed.unwrap()(ptr::null_mut(), 0, buffer, size, size_of_val(batch));
        }
    }
    fn cuptiActivityGetNextRecord(buffer: *mut u8, used: usize, record: *mut *mut u8) {
        let next = if (*record).is_null() { buffer } else { (*record).add(size_of::<Record>()) };
        if next == buffer.add(used) {
            return CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED;
        }
        record.write(next);
    }
}
