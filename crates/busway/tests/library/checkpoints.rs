//! Safetensors files, whole and damaged.

use std::{fs, path::Path};

use busway::{Checkpoint, Dtype, Engine, Error};
use serde_json::json;
use test_support::{MIB, noise};

use crate::{batches::uploaded, lock_driver};

/// A file of int16 vectors.
fn file(tensors: &[(&str, &[u8])]) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for &(name, bytes) in tensors {
        header[name] = json!({"dtype": "I16", "shape": [bytes.len() / 2], "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&header.len().to_le_bytes()[..], header.as_bytes(), &data].concat()
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let message = Checkpoint::open(path).unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn shards_load_by_their_index_or_their_folder() {
    let (_lock, context) = lock_driver();
    let (engine, folder) = (Engine::new(*context).unwrap(), tempfile::tempdir().unwrap());
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    let large = noise(1, 9 * MIB + 2);
    let tensors = [("b", &large[..]), ("a", &[1, 0]), ("empty", &[]), ("c", &[2, 0, 3, 0])];
    write("1.safetensors", &file(&tensors[..2]));
    write("2.safetensors", &file(&tensors[2..]));
    write("._1.safetensors", b"a Mac's");
    let assert_loads = || {
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let mut found: Vec<_> = checkpoint
            .tensors()
            .map(|tensor| {
                (
                    tensor.name,
                    uploaded(&context, &engine, tensor.source(Dtype::I16).unwrap()).unwrap(),
                )
            })
            .collect();
        found.sort_by_key(|found| tensors.iter().position(|tensor| tensor.0 == found.0));
        assert!(found.iter().map(|(name, bytes)| (*name, &bytes[..])).eq(tensors));
    };
    assert_loads();
    write("more-02-of-02.safetensors", &file(&[]));
    assert_refused(folder.path(), "more-01-of-02");
    write("more-01-of-02.safetensors", &file(&[]));
    write("consolidated.safetensors", &file(&tensors));
    assert_refused(folder.path(), "is in both");
    let index = |map| {
        write(
            "model.safetensors.index.json",
            format!("\u{feff}{}\r\n", json!({"weight_map": map})).as_bytes(),
        )
    };
    index(json!({"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}));
    assert_loads();
    for (map, cause) in [
        (json!({"a": "3.safetensors"}), "3.safetensors\": No such file"),
        (json!({"d": "1.safetensors"}), "lacks \"d\""),
        (json!({"a": "../1.safetensors"}), "outside its folder"),
        (json!([]), "not an index"),
    ] {
        index(map);
        assert_refused(folder.path(), cause);
    }
}

#[test]
fn a_file_that_shrinks_while_it_is_read_is_an_error() {
    let (_lock, context) = lock_driver();
    let (engine, path) = (Engine::new(*context).unwrap(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&path, file(&[("a", &noise(2, 6 * MIB))])).unwrap();
    let checkpoint = Checkpoint::open(&path).unwrap();
    path.as_file().set_len(5 * MIB as u64).unwrap();
    let source = checkpoint.tensors().next().unwrap().source(Dtype::I16).unwrap();
    assert!(matches!(uploaded(&context, &engine, source), Err(Error::Io { .. })));
}

#[test]
fn damage_is_named_and_never_panics() {
    let (path, whole) =
        (tempfile::NamedTempFile::new().unwrap(), file(&[("a", &[1; 40]), ("b", &[2; 8])]));
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], "should have"),
        (&whole[..20], "ends inside its header"),
        (b"", "not a safetensors file"),
        (b"GGUF\x03\0\0\0", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(path.path(), cause);
    }
    assert_refused(Path::new("/dev/zero"), "not a plain file");
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..2000 {
        let mut bytes = whole.clone();
        bytes[random.usize(..whole.len() - 48)] = *random.choice(b"0189,[]\"\0\xff").unwrap();
        fs::write(&path, bytes).unwrap();
        if let Ok(checkpoint) = Checkpoint::open(&path) {
            assert_eq!(checkpoint.tensors().map(|tensor| tensor.layout.size()).sum::<usize>(), 48);
        }
    }
}
