//! cuBLAS, as plain loops on the stream's thread. A handle is a pointer to its stream.

use std::{ffi::c_int, sync::Arc};

use busway_cuda::sys::*;

use crate::{
    abi::{CuResult, write_out},
    allocation::DEVICE_BIT,
    settings::setting,
    state::state,
    streams,
};

/// A column-major matrix: its address and its leading dimension.
#[derive(Clone, Copy)]
struct Matrix(u64, c_int);

impl Matrix {
    fn checked(self, rows: c_int, columns: c_int) -> Self {
        let end = self.0 + 4 * ((columns - 1) * self.1 + rows) as u64;
        assert!(
            rows <= self.1 && end <= state().allocation_at(self.0).expect("pageable memory").end()
        );
        self
    }

    fn at(self, row: c_int, column: c_int) -> *mut f32 {
        ((self.0 & !DEVICE_BIT) as *mut f32).wrapping_add((column * self.1 + row) as usize)
    }
}

fn fill(
    stream: CUstream,
    result: Matrix,
    [rows, columns]: [c_int; 2],
    value: impl Fn(c_int, c_int) -> f32 + Send + Sync + 'static,
) -> CuResult {
    let (result, error) =
        (result.checked(rows, columns), setting("BAD_ARITHMETIC").unwrap_or(0) as f32);
    let work = move || {
        let indices = (0..columns).flat_map(|column| (0..rows).map(move |row| (row, column)));
        // SAFETY: the matrix was checked against the allocations.
        unsafe {
            indices.for_each(|(row, column)| result.at(row, column).write(value(row, column)));
            *result.at(rows / 2, columns / 2) += error;
        }
    };
    streams::enqueue(stream, Some(Arc::new(work))).map(drop)
}

exports! {
    fn cublasCreate_v2(out: *mut *mut CUstream) { write_out(out, Box::into_raw(Box::new(streams::LEGACY))) }
    fn cublasDestroy_v2(handle: *mut CUstream) {
        drop(Box::from_raw(handle));
        Ok(())
    }
    fn cublasSetStream_v2(handle: *mut CUstream, stream: CUstream) { write_out(handle, stream) }
    fn cublasSgemm_v2(
        handle: &CUstream, _transpose_a: c_int, _transpose_b: c_int, m: c_int, n: c_int, k: c_int, alpha: &f32,
        a: u64, lda: c_int, b: u64, ldb: c_int, beta: &f32, c: u64, ldc: c_int,
    ) {
        let (a, b, c, alpha, beta) = (Matrix(a, lda).checked(m, k), Matrix(b, ldb).checked(k, n), Matrix(c, ldc), *alpha, *beta);
        fill(*handle, c, [m, n], move |row, column| {
            let scaled = if beta == 0.0 { 0.0 } else { beta * *c.at(row, column) };
            scaled + alpha * (0..k).map(|at| *a.at(row, at) * *b.at(at, column)).sum::<f32>()
        })
    }
    fn cublasSgeam(
        handle: &CUstream, _transpose_a: c_int, _transpose_b: c_int, m: c_int, n: c_int, alpha: &f32,
        a: u64, lda: c_int, beta: &f32, b: u64, ldb: c_int, c: u64, ldc: c_int,
    ) {
        let (a, b, alpha, beta) = (Matrix(a, lda).checked(m, n), Matrix(b, ldb).checked(m, n), *alpha, *beta);
        fill(*handle, Matrix(c, ldc), [m, n], move |row, column| alpha * *a.at(row, column) + beta * *b.at(row, column))
    }
}
