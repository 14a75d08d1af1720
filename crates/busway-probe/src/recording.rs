//! Creates a `.busway` file for the recorder to write, and completes it once the program has ended.

use std::{
    env,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use busway::cuda::Device;
use busway_data::{
    cases,
    history::WindowSummary,
    recording::{self, Chunk, Record},
};
use busway_files::{
    Contents, Destination, Inputs, OutputKind, OutputPath, cannot_write, folder_of,
};
use busway_import::trace::recording::{RecordingScan, scan};
use busway_record::{Settings, unique};

use crate::{
    machine::probe,
    plan::{Plan, Probe, Sizes},
};

/// The process id under which busway itself adds records to the file.
const COMMAND: u64 = 0;

pub struct Recording {
    /// Where the records are written.
    pub path: PathBuf,
    pub token: u64,
    file: File,
    /// The file or stream that is to get the recording, if `path` is only a temporary file.
    target: Option<PathBuf>,
}

impl Recording {
    /// The output must have passed [`busway_files::check`]. A new file is written where it belongs, so that
    /// it survives a kill. Anything else waits for [`save`](Self::save).
    pub fn create(output: OutputPath<'_>) -> anyhow::Result<Self> {
        let path = output.path;
        let started = match output.destination()? {
            Destination::File(_) if path.symlink_metadata().is_err() => start(path),
            Destination::File(file) if !file.exists() => start(&file),
            Destination::File(file) => start_temporary(folder_of(&file), path)
                .or_else(|_| start_temporary(&env::temp_dir(), path)),
            _ => start_temporary(&env::temp_dir(), path),
        };
        started.with_context(|| cannot_write(path))
    }

    /// Creates a recording of this process. Its own arguments may name the recording that it
    /// replaces.
    pub fn of_this_process(path: &Path) -> anyhow::Result<Self> {
        let output = OutputPath { path, kind: OutputKind::Recording, force: true };
        let is_other_file =
            path.is_file() && !matches!(Contents::of(path), Contents::Recording | Contents::Empty);
        let command: Vec<_> = env::args_os().filter(|_| is_other_file).collect();
        busway_files::check(&[output], &Inputs::of_command(&command))?;
        Self::create(output)
    }

    /// Creates a recording in the current folder, named after the command's script or program, and
    /// numbered if that name is taken.
    pub fn named_for(command: &[OsString]) -> anyhow::Result<Self> {
        let words = command.iter().map(Path::new);
        let script = words.clone().find(|word| word.extension().is_some_and(|kind| kind == "py"));
        let stem =
            script.into_iter().chain(words.take(1)).find_map(Path::file_stem).unwrap_or_default();
        let is_plain = |letter: &char| letter.is_alphanumeric() || "_-.".contains(*letter);
        let stem: String = stem.to_string_lossy().chars().filter(is_plain).take(48).collect();
        let stem = Some(stem.trim_start_matches(['-', '.']))
            .filter(|stem| !stem.is_empty())
            .unwrap_or("recording");
        let mut path = PathBuf::from(format!("{stem}.busway"));
        for number in 2.. {
            match start(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    path = format!("{stem}-{number}.busway").into();
                }
                started => {
                    return started.with_context(|| {
                        format!("cannot write {path:?}. Give --save a file in a writable folder")
                    });
                }
            }
        }
        unreachable!("a folder holds fewer files than there are numbers")
    }

    /// Creates the file of one of the windows that `--every` repeats.
    pub fn of_window(window: &Settings) -> anyhow::Result<Self> {
        start_with_token(&window.file, window.token).with_context(|| cannot_write(&window.file))
    }

    /// Opens a recording that another process created for `output`, in order to complete it.
    pub fn reopen(path: &Path, output: Option<&Path>) -> anyhow::Result<Self> {
        let file = File::options().append(true).open(path).with_context(|| cannot_write(path))?;
        let target = output.filter(|output| output.canonicalize().ok() != path.canonicalize().ok());
        Ok(Self { path: path.to_owned(), token: 0, file, target: target.map(Path::to_owned) })
    }

    /// Adds the source lines of native stacks, and the GPUs' PCIe links. Their bandwidth is
    /// measured if `may_load`.
    pub fn complete(
        &mut self,
        may_load: bool,
        warn: impl FnOnce(String),
    ) -> anyhow::Result<RecordingScan> {
        let found = scan(File::open(&self.path)?, &env::current_dir().unwrap_or_default())?;
        let machine = (!found.gpus.is_empty())
            .then(|| machine(|address| found.gpus.contains(address), may_load));
        let machine =
            machine.flatten().map(|json| Chunk::of([Record::Machine(json)]).framed(COMMAND));
        if let Err(error) =
            self.file.write_all(&[&found.names[..], &machine.unwrap_or_default()].concat())
        {
            warn(format!("cannot add the link and native lines to {:?}: {error}.", self.path));
        }
        Ok(found)
    }

    pub fn add_history(&mut self, windows: &[WindowSummary]) -> anyhow::Result<()> {
        let records =
            windows.iter().map(|window| serde_json::to_string(window).map(Record::Window));
        let chunk = Chunk::of(records.collect::<Result<Vec<_>, _>>()?);
        self.file.write_all(&chunk.framed(COMMAND)).with_context(|| cannot_write(&self.path))
    }

    /// Moves a completed recording to where the user asked for it, unless a recording with no GPU
    /// work would replace a file.
    pub fn save(&self, found: &RecordingScan) -> anyhow::Result<Saved> {
        let Some(target) = &self.target else { return Ok(Saved::InFile(self.path.clone())) };
        let save = |destination: Destination| match &destination {
            Destination::File(old)
                if !found.has_gpu_work && old.metadata().is_ok_and(|old| old.len() > 0) =>
            {
                Ok(Saved::No)
            }
            Destination::File(_) => {
                destination.write_file(&self.path).map(|()| Saved::InFile(target.clone()))
            }
            _ => destination.write_file(&self.path).map(|()| Saved::ToStream),
        };
        Destination::of(target).and_then(save).with_context(|| {
            format!("cannot write {target:?}. The recording is in {:?}", self.path)
        })
    }

    /// Call this once the recording is saved, and nothing writes or reads it any more.
    pub fn remove_temporary(&self) {
        if self.target.is_some() {
            self.discard();
        }
    }

    pub fn discard(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub enum Saved {
    InFile(PathBuf),
    ToStream,
    /// The old file was kept.
    No,
}

fn start(path: &Path) -> io::Result<Recording> {
    start_with_token(path, unique())
}

fn start_with_token(path: &Path, token: u64) -> io::Result<Recording> {
    let mut file = File::options().append(true).create_new(true).open(path)?;
    file.write_all(&recording::header(token)).inspect_err(|_| drop(fs::remove_file(path)))?;
    Ok(Recording { path: path.to_owned(), token, file, target: None })
}

/// The file is not hidden, since it holds the recording if busway is killed.
fn start_temporary(folder: &Path, target: &Path) -> io::Result<Recording> {
    let stem = target.file_stem().unwrap_or_default().to_string_lossy();
    let prefix = format!("{stem:.48}.partial-");
    let made = tempfile::Builder::new().prefix(&prefix).suffix(".busway").make_in(folder, start)?;
    let (recording, _) = made.keep()?;
    if let Some(old) = target.metadata().ok().filter(|old| old.is_file()) {
        // The replacement of a private recording must be private from the start.
        let _ = recording
            .file
            .set_permissions(Permissions::from_mode(old.permissions().mode() | 0o600));
    }
    Ok(Recording { target: Some(target.to_owned()), ..recording })
}

/// The chosen GPUs of this machine, as JSON.
fn machine(is_chosen: impl Fn(&String) -> bool, may_load: bool) -> Option<String> {
    let address = |index| Device::get(index).ok()?.pci_address().ok();
    let gpus: Vec<_> = (0..Device::count().ok()?)
        .filter(|&index| address(index).is_some_and(|address| is_chosen(&address)))
        .collect();
    let plan = if may_load {
        Plan { cases: vec![cases::UP_PINNED], sizes: Sizes::Quick }
    } else {
        Plan::passive()
    };
    let machine = probe(&Probe {
        gpus: &gpus,
        plan,
        loads_busy: false,
        root: Path::new("/"),
        progress: &|_, _, _| (),
    });
    serde_json::to_string(&machine.ok()?.saved()).ok()
}
