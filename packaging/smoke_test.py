"""Tries an installed busway on a platform where it has no GPU support.

Usage: smoke_test.py COMMAND [PYTHON]. Each may start with an emulator, as in "qemu-aarch64 busway".
PYTHON is an interpreter that has the package.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

RECORDINGS = Path(__file__).resolve().parents[1] / "crates/busway-cli/recordings"
COMMAND, *PYTHON = (shlex.split(words, posix=os.name == "posix") for words in sys.argv[1:])
NEEDS = "GPU features need x86-64 Linux"


class Installed(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copy(RECORDINGS / "h200.json", self.folder / "m.json")
        shutil.copy(RECORDINGS / "round_trip.json.gz", self.folder / "t.gz")

    def busway(self, words, status=0, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | streams
        command = [*COMMAND, *words.split()]
        done = subprocess.run(
            command, cwd=self.folder, stderr=subprocess.PIPE, encoding="utf-8", **streams
        )
        self.assertEqual(done.returncode, status, f"{words}: {done.stderr}")
        return done.stderr if status else done.stdout

    def test_the_commands_that_need_no_gpu_work(self):
        for words, expected in [
            ("report t.gz", "Transfer-bound"),
            ("report t.gz --format html", "<title>busway report"),
            ("compare t.gz t.gz", "t.gz"),
            ("compare m.json m.json", "agree"),
            ("check --machine m.json", "H200"),
            ("check --rate 12GB/s --link gen3x16", "Gen3 x16"),
            ("fit --size 7GB --model-layers 32 --vram 24GB", "fits"),
            ("demo", NEEDS),
            ("completions bash", "_busway"),
        ]:
            with self.subTest(words):
                self.assertIn(expected, self.busway(words))

    def test_the_gpu_commands_say_in_a_line_what_they_need(self):
        for words in ["run -q -- true", "record true", "env", "watch --count 1", "check", "bench"]:
            with self.subTest(words):
                (line,) = self.busway(words, 3).splitlines()
                self.assertIn(NEEDS, line)

    def test_no_output_replaces_an_input(self):
        before = (self.folder / "m.json").read_bytes()
        os.link(self.folder / "m.json", self.folder / "hard.json")
        (self.folder / "sub").mkdir()
        check = "check --force --machine"
        for output in ["-o sub/../m.json", "-o hard.json", "-o new.json --save ./new.json"]:
            self.assertIn("would overwrite", self.busway(f"{check} m.json {output}", 2))
        with open(self.folder / "m.json") as file:
            self.assertIn("would overwrite", self.busway(f"{check} - -o m.json", 2, stdin=file))
        with open(self.folder / "m.json", "a") as file:
            self.assertIn("would overwrite", self.busway(f"{check} m.json -o -", 2, stdout=file))
        self.assertEqual((self.folder / "m.json").read_bytes(), before)

    def test_names_that_differ_only_in_case_may_be_one_file(self):
        if "linux" in self.busway("env", 3).rpartition("this is")[2]:
            self.skipTest("Linux tells such names apart")
        refusal = self.busway("check --machine m.json -o new.json --save NEW.json", 2)
        self.assertIn("would overwrite", refusal)

    def test_a_result_is_replaced_but_a_trace_only_with_force(self):
        for _ in range(2):
            self.busway("report t.gz -o report.json")
        self.assertIn("schema", json.loads((self.folder / "report.json").read_bytes()))
        self.assertIn("add --force", self.busway("check --machine m.json -o t.gz", 2))
        self.busway("check --machine m.json -o t.gz --force")
        self.assertIn(b"H200", (self.folder / "t.gz").read_bytes())

    def test_a_stream_is_appended_to(self):
        is_windows = "windows" in self.busway("env", 3)
        self.busway(f"report t.gz -o {'NUL' if is_windows else '/dev/null'}")
        for name in ["-", "log", *([] if is_windows else ["/dev/stdout"])]:
            with open(self.folder / "log", "w") as log:
                print("before", file=log, flush=True)
                self.busway(f"report t.gz -o {name}", stdout=log)
            self.assertEqual((self.folder / "log").read_bytes().split()[0], b"before")
            self.assertIn(b"Transfer-bound", (self.folder / "log").read_bytes())

    @unittest.skipUnless(PYTHON, "no interpreter was named")
    def test_the_python_functions_say_what_they_need(self):
        code = """
import busway
from busway import *
assert __version__ and not isinstance(1, DeviceArray) and not hasattr(busway, "other")
for function in load, offload, pack, prefetch, record, stats, to_device, to_host:
    try:
        function(b"ab", device=0)
    except CudaError as error:
        print(error)
"""
        printed = subprocess.check_output([*PYTHON[0], "-c", code], cwd=self.folder, text=True)
        self.assertEqual(printed.count(NEEDS), 8)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
