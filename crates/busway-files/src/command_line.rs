//! The files that a child's command line names.
//!
//! busway cannot know a program's syntax, so it treats every part of every argument as a path. A
//! false match only makes the user pick another output name, while a miss could destroy a file.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use glob::Pattern;

use crate::inputs::Inputs;

/// The characters that can delimit a path in options, lists, shell commands and inline code.
const PUNCTUATION: &[u8] = b"=,:;|&<>()[]{}@'\"`\n";
/// How deeply shell commands may nest, as in `sudo sh -c "bash -c '...'"`.
const MAX_NESTING: usize = 4;
const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];
/// Each folder multiplies the work, and the one after `cd` or `-C` comes early.
const MAX_WORKING_FOLDERS: usize = 8;

impl Inputs {
    /// What a child may read or write, as far as its command line tells. It inherits stdin.
    pub fn of_command(command: &[OsString]) -> Self {
        let mut words = Vec::new();
        command.iter().for_each(|word| add_parts(word.as_bytes(), MAX_NESTING, &mut words));
        add_shell_wildcards(
            &Vec::from_iter(command.iter().map(|word| word.as_bytes())),
            &mut words,
        );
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
    add_shell_wildcards(&words, parts);
    let by_shell = words.into_iter().chain(expanded(word));
    by_shell.filter(|inner| inner != word).for_each(|inner| add_parts(&inner, nesting, parts));
}

/// Adds the wildcards of each script that these words give to a shell's `-c`. Elsewhere only a word
/// with a dot or a slash is taken for a wildcard, since code in other languages has stars too.
fn add_shell_wildcards(words: &[impl AsRef<[u8]>], parts: &mut Vec<PathBuf>) {
    let from_shell: Vec<_> =
        words.iter().map(AsRef::as_ref).skip_while(|word| !word.ends_with(b"sh")).collect();
    let is_script_flag = |word: &[u8]| word.starts_with(b"-") && word.ends_with(b"c");
    for script in from_shell.windows(2).filter(|pair| is_script_flag(pair[0])).map(|pair| pair[1]) {
        for command in script.split(|byte| b"|&;<>\n".contains(byte)) {
            let command = String::from_utf8_lossy(command);
            // A star in arithmetic or in quotes is not a wildcard.
            if !command.contains("((") && !command.contains(['"', '\'']) {
                let wildcards = command.split_whitespace().filter(|word| word.contains(WILDCARDS));
                parts.extend(wildcards.map(|word| Path::new(".").join(word)));
            }
        }
    }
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
    // JSON has brackets and braces too.
    word.to_str().filter(|word| {
        word.contains(WILDCARDS) && word.contains(['.', '/']) && !word.contains('"')
    })?;
    // Outputs are compared by their real paths, so the folders before the first wildcard must be too.
    let is_literal = |part: &Component<'_>| !part.as_os_str().to_string_lossy().contains(WILDCARDS);
    let folder: PathBuf = path.components().take_while(is_literal).collect();
    let real = Path::new(".").join(&folder).canonicalize().ok()?;
    let mut pattern = PathBuf::from(Pattern::escape(real.to_str()?));
    for part in path.components().skip_while(is_literal) {
        pattern.push(as_glob(part.as_os_str().to_str()?));
    }
    Pattern::new(pattern.to_str()?).ok()
}

/// Turns bash's `{a,b}` into a star, which matches at least as much, and joins neighbouring stars.
fn as_glob(part: &str) -> String {
    if part == "**" {
        return part.to_owned();
    }
    let braces =
        part.split_once('{').and_then(|(before, rest)| Some((before, rest.rsplit_once('}')?.1)));
    let part = braces.map_or(part.to_owned(), |(before, after)| format!("{before}*{after}"));
    let mut characters: Vec<_> = part.chars().collect();
    characters.dedup_by(|next, last| [*next, *last] == ['*'; 2]);
    characters.into_iter().collect()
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
