//! Cuts a part of a copy's packed bytes into the boxes that one DMA each can move.

use std::{iter, ops::Range};

/// A size or a position: bytes along a row, rows, and slices.
pub type Triple = [usize; 3];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub origin: Triple,
    pub extent: Triple,
}

impl Block {
    pub fn len(&self) -> usize {
        self.extent.iter().product()
    }
}

/// At most five blocks, in order: the ends of a row and of a slice, whole slices, and the starts of a
/// slice and of a row.
pub fn blocks(extent: Triple, mut bytes: Range<usize>) -> impl Iterator<Item = Block> {
    let [width, height, _] = extent;
    iter::from_fn(move || {
        let (x, row) = (bytes.start % width, bytes.start / width);
        let (y, rows) = (row % height, bytes.len() / width);
        let extent = match () {
            () if bytes.is_empty() => return None,
            () if x > 0 || rows == 0 => [bytes.len().min(width - x), 1, 1],
            () if y > 0 || rows < height => [width, rows.min(height - y), 1],
            () => [width, height, rows / height],
        };
        let block = Block { origin: [x, y, row / height], extent };
        bytes.start += block.len();
        Some(block)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_hold_each_byte_once_and_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let extent = [(); 3].map(|()| random.usize(1..7));
            let end = random.usize(..=extent.iter().product::<usize>());
            let bytes = random.usize(..=end)..end;
            let mut visited = Vec::new();
            for Block { origin, extent: part } in blocks(extent, bytes.clone()) {
                let axis = |axis: usize| origin[axis]..origin[axis] + part[axis];
                assert!((0..3).all(|index| axis(index).end <= extent[index]));
                for (z, y) in axis(2).flat_map(|z| axis(1).map(move |y| (z, y))) {
                    visited.extend(axis(0).map(|x| (z * extent[1] + y) * extent[0] + x));
                }
            }
            assert_eq!(visited, Vec::from_iter(bytes.clone()));
            assert!(blocks(extent, bytes).count() <= 5);
        }
    }
}
