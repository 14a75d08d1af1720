//! The files that a child's command line names.
//!
//! busway cannot know a program's syntax, so it treats every part of every argument as a path. A
//! false match only makes the user pick another output name, while a miss could destroy a file.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use glob::Pattern;

use crate::inputs::Inputs;

/// The characters that can delimit a path in options, lists, shell commands and inline code.
const PUNCTUATION: &[u8] = b"=,:;|&<>()[]{}@'\"`\n";
/// How deeply shell commands may nest, as in `sudo sh -c "bash -c '...'"`.
const MAX_NESTING: usize = 4;
/// Each pair of braces multiplies the work.
const MAX_ALTERNATIVES: usize = 16;
/// Each folder multiplies the work, and the one after `cd` or `-C` comes early.
const MAX_WORKING_FOLDERS: usize = 8;

impl Inputs {
    /// What a child may read or write, as far as its command line tells. It inherits stdin.
    pub fn of_command(command: &[OsString]) -> Self {
        let mut words = Vec::new();
        command.iter().for_each(|word| add_parts(word.as_bytes(), MAX_NESTING, &mut words));
        let mut seen = BTreeSet::new();
        words.retain(|word| seen.insert(word.clone()));

        // A lone slash is more often a division than the root folder.
        let is_folder = |path: &&PathBuf| path.parent().is_some() && path.is_dir();
        let folders: Vec<_> = words.iter().filter(is_folder).cloned().collect();
        let mut working_folders = vec![PathBuf::new()];
        working_folders.extend(folders.iter().take(MAX_WORKING_FOLDERS).cloned());
        let module_folders = [&working_folders[..], &search_path("PYTHONPATH")].concat();
        let program_folders = search_path("PATH");

        let mut inputs = Self { folders, reads_stdin: true, ..Self::default() };
        for word in &words {
            for path in working_folders.iter().map(|folder| folder.join(word)) {
                inputs.wildcards.extend(wildcard(word, &path));
                inputs.arguments.push(path);
            }
            if !word.as_os_str().as_bytes().contains(&b'/') {
                let programs = program_folders.iter().map(|folder| folder.join(word));
                let modules = module_folders.iter().flat_map(|folder| module_files(folder, word));
                inputs.arguments.extend(programs.chain(modules).filter(|file| file.is_file()));
            }
        }
        inputs
    }
}

/// Adds the word, and each part of it that could be a path.
fn add_parts(word: &[u8], nesting: usize, parts: &mut Vec<PathBuf>) {
    let after_equals = word.splitn(2, |&byte| byte == b'=').skip(1);
    let pieces = word.split(|byte| PUNCTUATION.contains(byte));
    let pieces = pieces.flat_map(|piece| {
        [piece, piece.trim_ascii()].into_iter().chain(piece.split(u8::is_ascii_whitespace))
    });
    for part in [word].into_iter().chain(after_equals).chain(pieces) {
        let after_short_option = match part {
            [b'-', letter, value @ ..] if letter.is_ascii_alphabetic() => value,
            _ => &[],
        };
        let paths = [part, after_short_option].into_iter().filter(|path| !path.is_empty());
        parts.extend(paths.map(|path| PathBuf::from(OsStr::from_bytes(path))));
    }
    let Some(nesting) = nesting.checked_sub(1) else { return };
    let words = shlex::bytes::split(word).unwrap_or_default();
    // A multiplication has a second factor, and a command that is given every file often has none.
    let ends_command = |next: Option<&Vec<u8>>| {
        next.is_none_or(|next| next.first().is_some_and(|first| b"|&;<>".contains(first)))
    };
    let is_every_file = |(place, word): (usize, &Vec<u8>)| {
        word.starts_with(b"*;") || (word == b"*" && ends_command(words.get(place + 1)))
    };
    if words.len() > 1 && words.iter().enumerate().any(is_every_file) {
        parts.push("./*".into());
    }
    let alternatives = if words.len() == 1 { brace_alternatives(word) } else { Vec::new() };
    let by_shell = words.into_iter().chain(expanded(word)).chain(alternatives);
    by_shell.filter(|inner| inner != word).for_each(|inner| add_parts(&inner, nesting, parts));
}

/// Expands the word's first `{a,b}`, as bash would. A range such as `{1..8}` becomes a wildcard.
fn brace_alternatives(word: &[u8]) -> Vec<Vec<u8>> {
    let parts = str::from_utf8(word).ok().and_then(|word| {
        let (start, after) = word.split_once('}')?;
        start.rsplit_once('{').map(|(before, inside)| (before, inside, after))
    });
    let Some((before, inside, after)) = parts else { return Vec::new() };
    let inside = if inside.contains("..") { "*" } else { inside };
    let choices = inside.split(',').take(MAX_ALTERNATIVES);
    choices.map(|choice| format!("{before}{choice}{after}").into_bytes()).collect()
}

/// Expands `~` and variables, as a shell in the child would.
fn expanded(word: &[u8]) -> Option<Vec<u8>> {
    let variable = |name: &str| env::var(name).ok();
    let text = str::from_utf8(word).ok()?;
    Some(
        shellexpand::full_with_context_no_errors(text, || variable("HOME"), variable)
            .as_bytes()
            .into(),
    )
}

/// Returns the word at `path` as an absolute pattern. It is matched rather than expanded, which
/// could take minutes on a data set.
fn wildcard(word: &Path, path: &Path) -> Option<Pattern> {
    // A lone star is more often a multiplication, so `add_parts` says where it is a wildcard.
    word.to_str().filter(|word| word.contains(['*', '?', '[']) && *word != "*")?;
    let here = Pattern::escape(env::current_dir().ok()?.to_str()?);
    Pattern::new(PathBuf::from_iter(Path::new(&here).join(path).components()).to_str()?).ok()
}

/// What Python could run or import for a name such as `package.module`.
fn module_files(folder: &Path, name: &Path) -> Vec<PathBuf> {
    let (mut files, mut package) = (Vec::new(), folder.to_owned());
    for part in name.to_string_lossy().split('.') {
        files.push(package.join(format!("{part}.py")));
        package.push(part);
        if !package.is_dir() {
            break;
        }
        files.extend(["__init__.py", "__main__.py"].map(|file| package.join(file)));
    }
    files
}

fn search_path(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).iter().flat_map(env::split_paths).collect()
}
