//! Matrices whose sum and product are exact in float32, and the same work on the CPU.

use std::thread;

/// A thread costs about this many multiplications to start.
const MIN_SHARE: usize = 1 << 22;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Product,
    Sum,
}

/// The elements are sixteenths from −1 to 1. A sum of 16,384 of their products needs 22 bits, so it
/// is exact in any order.
pub struct Matrices {
    pub operation: Operation,
    pub size: usize,
    pub left: Vec<f32>,
    pub right: Vec<f32>,
    /// The result times `probe` must be `expected` (Freivalds' check), which costs no product.
    probe: Vec<f64>,
    expected: Vec<f64>,
}

fn times(matrix: &[f32], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[f32]| {
        row.iter().zip(vector).map(|(&value, factor)| f64::from(value) * factor).sum()
    };
    matrix.chunks(vector.len()).map(dot).collect()
}

impl Matrices {
    pub fn new(operation: Operation, size: usize) -> Self {
        let mut random = fastrand::Rng::new();
        let [left, right] = [(); 2].map(|()| {
            (0..size * size).map(|_| f32::from(random.i8(-16..16)) / 16.0).collect::<Vec<_>>()
        });
        let probe: Vec<_> = (0..size).map(|_| f64::from(random.u16(1..))).collect();
        let by_right = times(&right, &probe);
        let expected = match operation {
            Operation::Product => times(&left, &by_right),
            Operation::Sum => {
                times(&left, &probe).iter().zip(by_right).map(|(a, b)| a + b).collect()
            }
        };
        Self { operation, size, left, right, probe, expected }
    }

    /// The size of one matrix.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.left[..])
    }

    pub fn is_result(&self, result: &[f32]) -> bool {
        times(result, &self.probe) == self.expected
    }

    pub fn on_cpu(&self, result: &mut [f32], most_threads: usize) {
        let size = self.size;
        let work_in_a_row =
            if self.operation == Operation::Product { size * size } else { 16 * size };
        let share = size * size.div_ceil(most_threads).max(MIN_SHARE / work_in_a_row);
        let mut parts =
            result.chunks_mut(share).zip(self.left.chunks(share)).zip(self.right.chunks(share));
        let work = |((result, left), right): ((&mut [f32], &[f32]), &[f32])| match self.operation {
            Operation::Sum => {
                result.iter_mut().zip(left).zip(right).for_each(|((sum, a), b)| *sum = a + b)
            }
            // SAFETY: `left` and `result` hold the same number of whole rows.
            Operation::Product => unsafe {
                let (rows, step) = (left.len() / size, size as isize);
                let (left, right, result) =
                    (left.as_ptr(), self.right.as_ptr(), result.as_mut_ptr());
                matrixmultiply::sgemm(
                    rows, size, size, 1.0, left, step, 1, right, step, 1, 0.0, result, step, 1,
                );
            },
        };
        thread::scope(|scope| {
            let own = parts.next();
            parts.for_each(|part| drop(scope.spawn(move || work(part))));
            own.map(work)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_passes_the_result_and_not_its_least_change() {
        for operation in [Operation::Product, Operation::Sum] {
            let (matrices, mut result) = (Matrices::new(operation, 600), vec![f32::NAN; 600 * 600]);
            assert!(!matrices.is_result(&result));
            matrices.on_cpu(&mut result, 7);
            assert!(matrices.is_result(&result));
            result[12_345] += 1.0 / 256.0;
            assert!(!matrices.is_result(&result));
        }
    }
}
