//! A canonical Huffman code for bytes.

use busway_cuda::unpack::LONGEST_CODE;

pub struct Code {
    /// How many symbols have each length, from one bit up.
    pub by_length: [u8; LONGEST_CODE],
    /// The symbols from the most frequent, which is the order of their codes.
    pub symbols: smallvec::SmallVec<[u8; 256]>,
}

impl Code {
    /// At least two counts must be above zero. `None` if all 256 symbols would get eight bits.
    pub fn new(counts: &[u32; 256]) -> Option<Self> {
        // Each leaf has its count above its symbol, so that leaves sort by count.
        let present = (0..).zip(counts).filter(|pair| *pair.1 > 0);
        let mut leaves: smallvec::SmallVec<[u32; 256]> =
            present.map(|(symbol, count)| count << 8 | symbol).collect();
        leaves.sort_unstable();
        // Small counts are raised until no code is too long.
        let mut least = (counts.iter().sum::<u32>() >> LONGEST_CODE).max(1);
        let by_length = loop {
            match lengths(&leaves, least) {
                Some(by_length) => break by_length,
                None => least += least.div_ceil(2),
            }
        };
        Some(Self {
            by_length: by_length
                .iter()
                .all(|&count| count < 256)
                .then(|| by_length.map(|count| count as u8))?,
            symbols: leaves.iter().rev().map(|&leaf| leaf as u8).collect(),
        })
    }

    /// Each symbol, with its code and that code's length.
    pub fn entries(&self) -> impl Iterator<Item = (u8, u32, u32)> {
        let lengths = (1..)
            .zip(self.by_length)
            .flat_map(|(length, count)| std::iter::repeat_n(length, count.into()));
        self.symbols.iter().zip(lengths).scan(0, |used, (&symbol, length)| {
            let spare = LONGEST_CODE as u32 - length;
            let code = *used >> spare;
            *used += 1 << spare;
            Some((symbol, code, length))
        })
    }
}

/// Huffman's algorithm on two queues, the sorted leaves and the branches made so far.
fn lengths(leaves: &[u32], least: u32) -> Option<[u16; LONGEST_CODE]> {
    let (mut weights, mut parents) = ([u32::MAX; 512], [0u16; 512]);
    weights.iter_mut().zip(leaves).for_each(|(weight, leaf)| *weight = (leaf >> 8).max(least));
    let (count, root) = (leaves.len(), 2 * leaves.len() - 2);
    let (mut leaf, mut branch) = (0, count);
    for new in count..=root {
        let mut lightest = || {
            let is_leaf = leaf < count && weights[leaf] <= weights[branch];
            let next = if is_leaf { &mut leaf } else { &mut branch };
            parents[*next] = new as u16;
            *next += 1;
            weights[*next - 1]
        };
        weights[new] = lightest() + lightest();
    }
    let (mut depths, mut by_length) = ([0u8; 512], [0; LONGEST_CODE]);
    for node in (0..root).rev() {
        depths[node] = depths[usize::from(parents[node])] + 1;
        *by_length.get_mut(usize::from(depths[node]) - 1)? += u16::from(node < count);
    }
    Some(by_length)
}
