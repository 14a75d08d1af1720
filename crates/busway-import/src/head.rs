//! The start of a file, which tells what kind it is.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use flate2::bufread::MultiGzDecoder;

use crate::{dump, saved};

pub const GZIP: &[u8] = &[0x1f, 0x8b];
/// A trace of a large job lists its process groups before its events.
const LEN: u64 = 1 << 20;

pub struct Head {
    /// The bytes are decompressed if the file is gzipped.
    pub(crate) bytes: Vec<u8>,
    is_gzipped: bool,
}

impl Head {
    pub fn of(path: &Path) -> io::Result<Self> {
        let (mut file, mut bytes) = (BufReader::new(File::open(path)?), Vec::new());
        let is_gzipped = file.fill_buf()?.starts_with(GZIP);
        if is_gzipped {
            // A truncated file still shows its start.
            let _ = MultiGzDecoder::new(file).take(LEN).read_to_end(&mut bytes);
        } else {
            file.take(LEN).read_to_end(&mut bytes)?;
        }
        Ok(Self { bytes, is_gzipped })
    }

    pub fn text(&self) -> Cow<'_, str> {
        encoding_rs::UTF_8.decode(&self.bytes).0
    }

    /// Whether the file is anything but UTF-8 text. The head may end within a character.
    pub fn is_binary(&self) -> bool {
        self.is_gzipped
            || self.bytes.iter().any(|&byte| byte < b'\x07')
            || str::from_utf8(&self.bytes).is_err_and(|error| error.error_len().is_some())
    }

    pub fn is_saved_machine(&self) -> bool {
        saved::is_machine(&self.text())
    }

    /// Whether it holds the output of lspci, nvidia-smi or nvidia-bug-report.sh.
    pub fn is_dump(&self) -> bool {
        dump::is_dump(&self.text())
    }
}
