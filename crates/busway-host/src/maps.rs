//! This process's memory mappings, from `/proc/self/maps`. [`Maps`] is safe in a signal handler.

use std::{ops::Range, os::fd::OwnedFd, sync::OnceLock};

use linux_raw_sys::general::{PROCFS_IOCTL_MAGIC, procmap_query, procmap_query_flags::*};
use rustix::{
    fs::{self, Mode, OFlags},
    io::{self, Errno},
    ioctl::{self, Updater, opcode},
};

use crate::fork;

/// This many bytes of a line hold every field before the path.
const LINE_START: usize = 96;

/// One virtual memory area.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Area {
    pub range: Range<usize>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_shared: bool,
    pub file: Option<AreaFile>,
}

/// The file behind an area. All parts of one mapping have the same value, however it is split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AreaFile {
    pub device: [u32; 2],
    pub inode: u64,
    /// The address at which the file's first byte would be. It may have wrapped around.
    pub base: usize,
}

impl AreaFile {
    fn new(device: [u32; 2], inode: u64, start: usize, offset: u64) -> Option<Self> {
        (inode != 0).then(|| Self { device, inode, base: start.wrapping_sub(offset as usize) })
    }
}

static FOR_QUERIES: OnceLock<Option<Maps>> = OnceLock::new();

impl Area {
    /// As [`at`](Self::at), but only by a query, and only once that has opened the maps. It is safe in a
    /// signal handler.
    pub(crate) fn by_query(address: usize) -> Option<Self> {
        FOR_QUERIES.get()?.as_ref().filter(|_| !fork::is_child())?.query(address).ok()
    }

    /// The area that holds an address. It takes under a microsecond from Linux 6.11, and before that
    /// reads the text of the maps as far as the address. A forked child gets `None`.
    pub fn at(address: usize) -> Option<Self> {
        Self::with_text_read(address).map(|found| found.0)
    }

    /// As [`at`](Self::at), with the bytes of text that it took.
    pub fn with_text_read(address: usize) -> Option<(Self, usize)> {
        let open = || {
            fork::watch();
            Maps::open(0).ok().filter(Maps::can_query)
        };
        if fork::is_child() {
            return None;
        }
        match FOR_QUERIES.get_or_init(open).as_ref().map(|maps| maps.query(address)) {
            Some(Ok(area)) => Some((area, 0)),
            Some(Err(Errno::NOENT)) => None,
            _ => {
                let mut maps = Maps::open(usize::MAX).ok()?;
                Some((maps.area_at(address).ok()??, usize::MAX - maps.text_allowed))
            }
        }
    }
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
        let (start, device) = (found.vma_start as usize, [found.dev_major, found.dev_minor]);
        Ok(Area {
            range: start..found.vma_end as usize,
            is_readable: found.vma_flags & PROCMAP_QUERY_VMA_READABLE as u64 != 0,
            is_writable: found.vma_flags & PROCMAP_QUERY_VMA_WRITABLE as u64 != 0,
            is_shared: found.vma_flags & PROCMAP_QUERY_VMA_SHARED as u64 != 0,
            file: AreaFile::new(device, found.inode, start, found.vma_offset),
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
    let mut fields = line.split(|&byte| byte == b' ').map_while(|field| str::from_utf8(field).ok());
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.next()?.split_once('-')?;
    let range = hex(start)? as usize..hex(end)? as usize;
    let (permissions, offset) = (fields.next()?, hex(fields.next()?)?);
    let (major, minor) = fields.next()?.split_once(':')?;
    let (device, inode) = ([hex(major)? as u32, hex(minor)? as u32], fields.next()?.parse().ok()?);
    Some(Area {
        is_readable: permissions.contains('r'),
        is_writable: permissions.contains('w'),
        is_shared: permissions.contains('s'),
        file: AreaFile::new(device, inode, range.start, offset),
        range,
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
        let file = fs::memfd_create("maps", fs::MemfdFlags::CLOEXEC).unwrap();
        // SAFETY: the mapping is new, and nothing touches it.
        let start = unsafe {
            let start =
                mm::mmap(ptr::null_mut(), 3 * PAGE, ProtFlags::READ, MapFlags::SHARED, &file, 0);
            let start = start.unwrap();
            let (middle, flags) = (start.add(PAGE), MapFlags::PRIVATE | MapFlags::FIXED);
            mm::mmap_anonymous(middle, PAGE, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
            mm::mprotect(middle.add(PAGE), PAGE, MprotectFlags::empty()).unwrap();
            start as usize
        };
        let status = fs::fstat(&file).unwrap();
        let device = [fs::major(status.st_dev), fs::minor(status.st_dev)];
        let file = Some(AreaFile { device, inode: status.st_ino, base: start });
        let expected = [(true, false, file), (true, true, None), (false, false, file)];
        for mut maps in [Maps::open(usize::MAX).unwrap(), as_text(usize::MAX)] {
            for (index, (is_readable, is_writable, file)) in expected.into_iter().enumerate() {
                let range = start + index * PAGE..start + (index + 1) * PAGE;
                let area = maps.area_at(range.start + 5).unwrap();
                let is_shared = file.is_some();
                assert_eq!(area, Area::at(range.start + 5));
                assert_eq!(area, Some(Area { range, is_readable, is_writable, is_shared, file }));
            }
        }
        assert_eq!(as_text(usize::MAX).area_at(PAGE), Ok(None));
        assert_eq!(Maps::open(usize::MAX).unwrap().area_at(PAGE), Ok(None));
        assert_eq!(as_text(10).area_at(start), Err(Errno::NOBUFS));
    }
}
