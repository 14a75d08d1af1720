//! This process's memory mappings, from `/proc/self/maps`. All of it is safe in a signal handler.

use std::{ops::Range, os::fd::OwnedFd};

use linux_raw_sys::general::{PROCFS_IOCTL_MAGIC, procmap_query, procmap_query_flags::*};
use rustix::{
    fs::{self, Mode, OFlags},
    io::{self, Errno},
    ioctl::{self, Updater, opcode},
};

/// This many bytes of a line hold every field before the path.
const LINE_START: usize = 96;

/// One virtual memory area.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Area {
    pub range: Range<usize>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_file: bool,
}

/// Looks up areas, which must be asked for in ascending order of address.
pub struct Maps {
    file: OwnedFd,
    /// Whether to try `PROCMAP_QUERY`, which Linux has from 6.11. Before that, the text is read.
    tries_query: bool,
    /// The buffer is small, since it may be on a signal handler's stack.
    text: [u8; 1024],
    unread: Range<usize>,
    text_allowed: usize,
}

impl Maps {
    /// The kernel writes about 200 bytes of text a microsecond, and `text_allowed` bounds that work.
    pub fn open(text_allowed: usize) -> io::Result<Self> {
        let file = fs::open(c"/proc/self/maps", OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { file, tries_query: true, text: [0; 1024], unread: 0..0, text_allowed })
    }

    /// Whether an area can be found without reading the text.
    pub fn can_query(&self) -> bool {
        // Nothing is mapped at address zero, and only a kernel that knows the request says so.
        self.query(0) == Err(Errno::NOENT)
    }

    /// The area that holds an address past the last one found. `NOBUFS` means too much text.
    pub fn area_at(&mut self, address: usize) -> io::Result<Option<Area>> {
        if self.tries_query {
            match self.query(address) {
                Ok(area) => return Ok(Some(area)),
                Err(Errno::NOENT) => return Ok(None),
                Err(_) => self.tries_query = false,
            }
        }
        while let Some(area) = self.read_line()? {
            if area.range.end > address {
                return Ok(Some(area).filter(|area| area.range.start <= address));
            }
        }
        Ok(None)
    }

    fn query(&self, address: usize) -> io::Result<Area> {
        const QUERY: ioctl::Opcode = opcode::read_write::<procmap_query>(PROCFS_IOCTL_MAGIC, 17);
        // SAFETY: zeros are a valid query with no buffers, and this is the request's type.
        let found = unsafe {
            let (size, query_addr) = (size_of::<procmap_query>() as u64, address as u64);
            let mut query = procmap_query { size, query_addr, ..std::mem::zeroed() };
            ioctl::ioctl(&self.file, Updater::<QUERY, _>::new(&mut query))?;
            query
        };
        Ok(Area {
            range: found.vma_start as usize..found.vma_end as usize,
            is_readable: found.vma_flags & PROCMAP_QUERY_VMA_READABLE as u64 != 0,
            is_writable: found.vma_flags & PROCMAP_QUERY_VMA_WRITABLE as u64 != 0,
            is_file: found.inode != 0,
        })
    }

    fn read_line(&mut self) -> io::Result<Option<Area>> {
        let (mut line, mut len) = ([b' '; LINE_START], 0);
        loop {
            if self.unread.is_empty() {
                self.unread = 0..io::retry_on_intr(|| io::read(&self.file, &mut self.text))?;
                self.text_allowed =
                    self.text_allowed.checked_sub(self.unread.len()).ok_or(Errno::NOBUFS)?;
            }
            match self.unread.next().map(|index| self.text[index]) {
                None => return Ok(None),
                Some(b'\n') => return parse(&line).map(Some).ok_or(Errno::INVAL),
                Some(byte) if len < LINE_START => (line[len], len) = (byte, len + 1),
                Some(_) => {}
            }
        }
    }
}

/// Reads `START-END PERMISSIONS OFFSET DEVICE INODE`.
fn parse(line: &[u8]) -> Option<Area> {
    let mut fields = line.split(|byte| b"- ".contains(byte));
    let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    let range = address()?..address()?;
    let mut fields = line.split(|&byte| byte == b' ').skip(1);
    let (permissions, inode) = (fields.next()?, fields.nth(2)?);
    Some(Area {
        range,
        is_readable: permissions.contains(&b'r'),
        is_writable: permissions.contains(&b'w'),
        is_file: inode != b"0",
    })
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::*;
    use crate::pages::PAGE;

    fn as_text(text_allowed: usize) -> Maps {
        Maps { tries_query: false, ..Maps::open(text_allowed).unwrap() }
    }

    #[test]
    fn the_query_and_the_text_give_each_area() {
        let file = tempfile::tempfile().unwrap();
        // SAFETY: the mapping is new, and nothing touches it.
        let start = unsafe {
            let start =
                mm::mmap(ptr::null_mut(), 3 * PAGE, ProtFlags::READ, MapFlags::SHARED, file, 0);
            let start = start.unwrap();
            let (middle, flags) = (start.add(PAGE), MapFlags::PRIVATE | MapFlags::FIXED);
            mm::mmap_anonymous(middle, PAGE, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
            mm::mprotect(middle.add(PAGE), PAGE, MprotectFlags::empty()).unwrap();
            start as usize
        };
        let expected = [(true, false, true), (true, true, false), (false, false, true)];
        for mut maps in [Maps::open(usize::MAX).unwrap(), as_text(usize::MAX)] {
            for (index, (is_readable, is_writable, is_file)) in expected.into_iter().enumerate() {
                let range = start + index * PAGE..start + (index + 1) * PAGE;
                let area = maps.area_at(range.start + 5).unwrap();
                assert_eq!(area, Some(Area { range, is_readable, is_writable, is_file }));
            }
        }
        assert_eq!(as_text(usize::MAX).area_at(PAGE), Ok(None));
        assert_eq!(Maps::open(usize::MAX).unwrap().area_at(PAGE), Ok(None));
        assert_eq!(as_text(10).area_at(start), Err(Errno::NOBUFS));
    }
}
