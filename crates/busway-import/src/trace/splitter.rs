//! Splits a large JSON stream into values. That bounds memory, and a broken value or a truncated
//! end loses nothing else.

use std::{io, sync::mpsc::Receiver};

use super::error::{Error, MAX_DEPTH, MAX_VALUE};

pub struct Splitter {
    blocks: Receiver<io::Result<Vec<u8>>>,
    buffer: Vec<u8>,
    position: usize,
    /// Why the stream ended, if not at the file's end.
    pub read_error: Option<io::Error>,
}

impl Splitter {
    pub fn new(blocks: Receiver<io::Result<Vec<u8>>>) -> Self {
        Self { blocks, buffer: Vec::new(), position: 0, read_error: None }
    }

    /// What has been read and not yet consumed.
    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.position..]
    }

    pub fn consume(&mut self, len: usize) {
        self.position += len;
    }

    /// Reads the next block, and returns whether there was one.
    fn refill(&mut self) -> bool {
        match self.blocks.recv() {
            Ok(Ok(block)) => {
                self.buffer.drain(..std::mem::take(&mut self.position));
                self.buffer.extend(block);
                return true;
            }
            Ok(Err(error)) => self.read_error = Some(error),
            Err(_) => {}
        }
        false
    }

    /// The next byte that is not a space, a separator or part of a byte-order mark.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            let is_filler = |byte: &&u8| {
                matches!(byte, b' ' | b'\n' | b'\r' | b'\t' | b',' | b':' | 0xEF | 0xBB | 0xBF)
            };
            self.position += self.rest().iter().take_while(is_filler).count();
            if !self.rest().is_empty() || !self.refill() {
                return self.rest().first().copied();
            }
        }
    }

    /// Takes the value that [`peek`](Self::peek) found, by matching its brackets and quotes.
    /// Returns `None` if the stream ends first.
    pub fn take_value(&mut self) -> Result<Option<&[u8]>, Error> {
        let (mut len, mut depth, mut is_in_string, mut is_escaped) = (0, 0usize, false, false);
        loop {
            if len == self.rest().len() && !self.refill() {
                return Ok(None);
            }
            let Some(&byte) = self.rest().get(len) else { continue };
            len += 1;
            let may_end = match byte {
                _ if is_escaped => {
                    is_escaped = false;
                    false
                }
                b'\\' if is_in_string => {
                    is_escaped = true;
                    false
                }
                b'"' => {
                    is_in_string = !is_in_string;
                    !is_in_string
                }
                _ if is_in_string => false,
                b'{' | b'[' => {
                    depth += 1;
                    false
                }
                b'}' | b']' if depth == 0 && len > 1 => {
                    len -= 1;
                    true
                }
                b'}' | b']' => {
                    depth = depth.saturating_sub(1);
                    true
                }
                _ => byte == b',',
            };
            if len > MAX_VALUE || depth > MAX_DEPTH {
                return Err(Error::PastLimits);
            }
            if may_end && depth == 0 {
                self.position += len;
                return Ok(Some(&self.buffer[self.position - len..self.position]));
            }
        }
    }
}

/// A value without the faults that Kineto can write: invalid UTF-8, raw control characters and a bare `N/A`.
pub fn repaired(value: &[u8]) -> String {
    String::from_utf8_lossy(value)
        .replace(|c: char| c < ' ', " ")
        .replace(": N/A", ": null")
        .replace(":N/A", ":null")
}
