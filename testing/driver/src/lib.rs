//! A mock of `libcuda.so.1`, NVML, CUPTI and cuBLAS, for tests on machines with no GPU. It is never
//! shipped, and its timings are meaningless.
//!
//! Each stream is a real thread that pauses at random, so a missing wait corrupts data. The calls
//! that block and the calls that fail follow version 580 of the real driver, and the conformance
//! programs run on both. [`faults`] injects faults into a running program. These environment
//! variables, each with the prefix `TEST_DRIVER_`, configure the mock:
//!
//! - `GPUS`: how many (default 1). `INTEGRATED`: they share the host's memory.
//! - `PIN_LIMIT`: the most bytes that one call may pin. `PIN_CAP`: the most in all. `DEVICE_LIMIT`: all device memory.
//! - `BUFFERED`: the longest `Async` upload that does not wait. `QUEUED_DOWNLOADS`: no `Async` download waits.
//! - `FILE_DELAY`: the milliseconds that a DMA from a pinned file waits before it reads.
//! - `BAD_LINK`: every copy with pinned memory is corrupt. `BAD_PEERS`: so is every direct peer copy.
//! - `BUSY`: NVML reports another user. `GENERATION`: the Gen5 link's current speed.
//! - `SUBSCRIBED`: another profiler holds CUPTI. `BAD_ARITHMETIC`: cuBLAS gets one element wrong.
//! - `PROFILER_FAILS`: which of the profiler's calls fails, from 0. `PROFILER_ERROR`: with which code.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

#[macro_use]
mod exports;

mod abi;
mod allocation;
mod context_stack;
mod contexts;
mod copies;
mod cublas;
mod cupti;
mod cupti_exports;
pub mod faults;
mod kernel_table;
mod kernels;
mod memory;
mod nvml;
mod pinned_pages;
mod proc_address;
mod process;
mod profiler;
mod settings;
mod state;
mod stream_state;
mod stream_thread;
mod streams;
mod strided;
mod waiting_kernel;
