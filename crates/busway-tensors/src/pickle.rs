//! Finds the end of a pickle, and checks what Python's unpickler would trust.
//!
//! Python hashes, prints and frees nested values without a limit on depth or work. So a short pickle
//! of plain data can overflow its stack, or keep it busy for years.

use std::{
    io::{self, Read},
    path::Path,
};

use crate::checkpoint::{corrupt, unreadable};

const MAX_LEN: u64 = 1_000_000_000;
const READ_SIZE: u64 = 64 << 10;

/// A level of a state takes up to four of these: a call, its arguments, a list and a pair.
const MAX_DEPTH: u32 = 500;

/// How long a pickle of `len` bytes may be when it is written out without sharing.
pub fn max_unshared_len(len: u64) -> u64 {
    len * 100 + 100_000_000
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("its pickle is damaged, cut short or over 1 GB. Fetch it again")]
    Damaged,
    #[error("it is nested over 100 deep, or holds itself. Use torch.load")]
    Nested,
    #[error("it repeats its own parts over a hundred times. Use torch.load")]
    Repetitive,
}

impl ReadError {
    pub fn in_file(self, path: &Path) -> crate::Error {
        match self {
            Self::Io(error) => unreadable(path)(error),
            reason => corrupt(path, reason.to_string()),
        }
    }
}

type Result<T> = std::result::Result<T, ReadError>;

/// Reads one pickle, without interpreting it. It refuses a length or a memo index that is beyond
/// the pickle's own size, for which the unpickler would allocate gigabytes.
pub fn read(source: impl Read) -> Result<Vec<u8>> {
    let mut input = Input { source: source.take(MAX_LEN), bytes: Vec::new(), end: 0 };
    let (mut stack, mut frame_end) = (Stack::default(), 0);
    loop {
        let start = input.end;
        let (opcode, argument) = input.instruction()?;
        let end = input.end;
        // The unpickler would skip the rest of a frame that ends inside an instruction.
        if start < frame_end && (end > frame_end || opcode == 0x95) {
            return Err(ReadError::Damaged);
        }
        match opcode {
            b'.' if frame_end > end => return Err(ReadError::Damaged),
            b'.' => break,
            0x95 => frame_end = end.saturating_add(argument),
            b'r' if argument > end => return Err(ReadError::Damaged),
            _ => stack.run(opcode, argument, &input.bytes[start..end])?,
        }
        if stack.repeated > max_unshared_len(end as u64) {
            return Err(ReadError::Repetitive);
        }
    }
    input.bytes.truncate(input.end);
    Ok(input.bytes)
}

struct Input<R> {
    source: R,
    /// All that has been read, which may go past the pickle.
    bytes: Vec<u8>,
    /// The end of what has been parsed.
    end: usize,
}

impl<R: Read> Input<R> {
    /// Returns the next opcode, and the number that follows it.
    #[inline(always)]
    fn instruction(&mut self) -> Result<(u8, usize)> {
        let opcode = self.take(1)?[0];
        // The sizes of the arguments are those in Python's `pickletools`.
        let (fixed, counted, lines) = match opcode {
            b'K' | b'h' | b'q' | 0x80 => (1, false, 0),
            b'M' => (2, false, 0),
            b'J' | b'j' | b'r' => (4, false, 0),
            b'G' | 0x95 => (8, false, 0),
            b'U' | b'C' | 0x8a | 0x8c => (1, true, 0),
            b'T' | b'B' | b'X' | 0x8b => (4, true, 0),
            0x8d | 0x8e | 0x96 => (8, true, 0),
            b'I' | b'L' => (0, false, 1),
            b'c' => (0, false, 2),
            _ => return Ok((opcode, 0)),
        };
        let digits = self.take(fixed)?.iter();
        let argument = digits.rfold(0, |high, &digit| high << 8 | usize::from(digit));
        if counted {
            self.take(argument)?;
        }
        for _ in 0..lines {
            while self.take(1)? != b"\n" {}
        }
        Ok((opcode, argument))
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Result<&[u8]> {
        while self.bytes.len() - self.end < len {
            self.read_more()?;
        }
        self.end += len;
        Ok(&self.bytes[self.end - len..self.end])
    }

    #[cold]
    fn read_more(&mut self) -> Result<()> {
        match self.source.by_ref().take(READ_SIZE).read_to_end(&mut self.bytes)? {
            0 => Err(ReadError::Damaged),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Value {
    /// The bytes that it would take in a pickle that shares nothing.
    size: u64,
    depth: u32,
    /// Its index in the memo.
    slot: Option<u32>,
    /// Whether it is a module of OmegaConf, a class in one, or an instance of that. Their nodes point
    /// to their parents, and `unpickling.py` applies the limits to what it keeps of them.
    is_omegaconf: bool,
}

/// Follows the unpickler's stack, with only the size and depth of each value.
#[derive(Default)]
struct Stack {
    values: Vec<Value>,
    marks: Vec<usize>,
    /// Each value, and whether it has been used again.
    memo: Vec<(Value, bool)>,
    /// The sizes of all values that were taken from the memo.
    repeated: u64,
}

impl Stack {
    #[inline(always)]
    fn run(&mut self, opcode: u8, argument: usize, instruction: &[u8]) -> Result<()> {
        let (count, adds) = match opcode {
            0x80 => return Ok(()),
            b'(' => {
                self.marks.push(self.values.len());
                return Ok(());
            }
            b'q' | b'r' => return self.memoize(argument),
            0x94 => return self.memoize(self.memo.len()),
            b'h' | b'j' => return self.repeat(argument),
            b'N'
            | b'K'
            | b'M'
            | b'J'
            | b'I'
            | b'L'
            | b'G'
            | b'U'
            | b'T'
            | b'X'
            | b'C'
            | b'B'
            | b'c'
            | b']'
            | b'}'
            | b')'
            | 0x88..=0x8f
            | 0x96 => (0, false),
            b'Q' | 0x85 => (1, false),
            b'R' | 0x81 | 0x86 | 0x93 => (2, false),
            0x87 | 0x92 => (3, false),
            b't' | 0x91 => (self.take_mark()?, false),
            b'a' | b'b' => (1, true),
            b's' => (2, true),
            b'e' | b'u' | 0x90 => (self.take_mark()?, true),
            // The pickler drops values only to close a cycle.
            b'0' | b'1' => return Err(ReadError::Nested),
            // The others are for protocol 0, old classes or extensions, which PyTorch does not write.
            _ => return Err(ReadError::Damaged),
        };
        let first = self.values.len().checked_sub(count).ok_or(ReadError::Damaged)?;
        let is_omegaconf = match instruction {
            [b'c', name @ ..] | [0x8c, _, name @ ..] => name.starts_with(b"omegaconf."),
            [0x81 | 0x93] => self.values[first].is_omegaconf,
            _ => false,
        };
        let (size, depth) = (self.values.drain(first..))
            .fold((instruction.len() as u64, 0), |sum, part| {
                (sum.0 + part.size, sum.1.max(part.depth + 1))
            });
        if depth > MAX_DEPTH {
            return Err(ReadError::Nested);
        }
        if adds {
            return self.add_to_top(size, depth);
        }
        self.values.push(Value { size, depth, slot: None, is_omegaconf });
        Ok(())
    }

    /// Returns the number of values above the mark.
    fn take_mark(&mut self) -> Result<usize> {
        let mark = self.marks.pop();
        mark.and_then(|mark| self.values.len().checked_sub(mark)).ok_or(ReadError::Damaged)
    }

    fn add_to_top(&mut self, size: u64, depth: u32) -> Result<()> {
        let top = self.values.last_mut().ok_or(ReadError::Damaged)?;
        (top.size, top.depth) = (top.size + size, top.depth.max(depth));
        match top.slot.map(|slot| &mut self.memo[slot as usize]) {
            // Only a value that holds itself is used before it is complete.
            Some((_, true)) if !top.is_omegaconf => return Err(ReadError::Nested),
            Some((known, _)) => *known = *top,
            None => {}
        }
        Ok(())
    }

    /// The pickler gives each value one index, and counts up.
    #[inline(always)]
    fn memoize(&mut self, slot: usize) -> Result<()> {
        let top = self.values.last_mut().filter(|top| top.slot.is_none());
        let top = top.filter(|_| slot >= self.memo.len()).ok_or(ReadError::Damaged)?;
        top.slot = Some(slot as u32);
        if slot > self.memo.len() {
            self.memo.resize(slot, Default::default());
        }
        self.memo.push((*top, false));
        Ok(())
    }

    fn repeat(&mut self, slot: usize) -> Result<()> {
        let (value, is_repeated) = self.memo.get_mut(slot).ok_or(ReadError::Damaged)?;
        *is_repeated = true;
        self.repeated += value.size;
        self.values.push(*value);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{ReadError::*, read};

    #[test]
    fn it_stops_at_the_end_and_not_at_a_full_stop_in_a_string() {
        let pickle = b"\x80\x02X\x03\0\0\0a.br\x01\0\0\0ca.b\nc.\n.";
        assert_eq!(read(&[&pickle[..], b"rest"].concat()[..]).unwrap(), pickle);
    }

    #[test]
    fn sizes_beyond_the_pickle_or_its_frame_are_refused() {
        for pickle in [
            &b"\x80\x02Nr\xff\xff\xff\x7f."[..],
            b"\x80\x04\x8e\0\0\0\0\0\x01\0\0.",
            b"\x80\x04\x95\x02\0\0\0\0\0\0\0M\0\0.",
            b"\x80\x04\x95\0\0\0\0\0\x01\0\0N.",
            b"N",
        ] {
            assert!(matches!(read(pickle), Err(Damaged)), "{pickle:?}");
        }
    }

    #[test]
    fn only_a_node_of_omegaconf_may_hold_itself() {
        let cycle = |class: &[u8]| [class, b")\x81q\0}Nh\0sb."].concat();
        assert!(read(&cycle(b"comegaconf.nodes\nAnyNode\n")[..]).is_ok());
        assert!(read(&cycle(b"\x8c\x0fomegaconf.nodes\x8c\x07AnyNode\x93")[..]).is_ok());
        assert!(matches!(read(&cycle(b"cargparse\nNamespace\n")[..]), Err(Nested)));
        assert!(matches!(read(&cycle(b"\x8c\x01a\x8c\x0aomegaconf.\x93")[..]), Err(Nested)));
    }

    #[test]
    fn depth_and_repetition_are_limited() {
        let nested = |depth| [b")", &b"\x85".repeat(depth)[..], b"."].concat();
        assert!(read(&nested(500)[..]).is_ok());
        assert!(matches!(read(&nested(501)[..]), Err(Nested)));
        // The second list is put in the first, and is filled only afterwards.
        assert!(matches!(read(&b"]q\0]q\x01ah\x01]a."[..]), Err(Nested)));

        let doubled = |times| {
            let steps = (0..times).flat_map(|slot| [b'q', slot, b'h', slot, 0x86]);
            b")".iter().copied().chain(steps).chain(*b".").collect::<Vec<_>>()
        };
        assert!(read(&doubled(20)[..]).is_ok());
        assert!(matches!(read(&doubled(60)[..]), Err(Repetitive)));
    }
}
