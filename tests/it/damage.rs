//! Damage is found, never checked out, and can be repaired.

use std::fs;

use scruple::record::{Product, Record, Statement, artifact_id};

use crate::sandbox::{Sandbox, tree};
use crate::tiny::{Tiny, noise};

#[test]
fn any_flipped_bit_is_found_and_an_intact_copy_repairs_it() {
    let repo = Sandbox::with(&[("model", &Tiny::new().in_bf16())]);
    let pack = &repo.packs()[0];
    let sound = fs::read(pack).unwrap();
    let in_trailer = [1, 10, 14, 30, 60].map(|back| sound.len() - back);
    for at in (0..sound.len()).step_by(sound.len() / 12).chain(in_trailer) {
        let mut bytes = sound.clone();
        bytes[at] ^= 4;
        fs::write(pack, bytes).unwrap();
        assert_eq!(repo.run("fsck --json").is(1, &[]).json()["affected"][0], "model", "byte {at}");
        assert_ne!(repo.run("checkout model -o ../out").code, 0, "byte {at}");
        assert!(!repo.path("../out").exists());
    }
    let mut bytes = sound;
    bytes[20_000] ^= 1;
    fs::write(pack, bytes).unwrap();
    repo.refuses(|repo| repo.run("drop model"), 1, &["only good copy"]);
    Tiny::new().tuned(1).write(&repo.path("other"));
    repo.ok("commit -m Add other");
    let intact = tree(&repo.path("model"));
    repo.run("checkout other -o model").is(2, &["no sound copy"]);
    assert!(tree(&repo.path("model")) == intact);
    repo.ok("add model");
    repo.ok("fsck");
    repo.ok("checkout model -o ../out");
    assert!(tree(&repo.path("../out")) == tree(&repo.path("model")));
}

#[test]
fn a_lost_pack_is_damage_and_names_what_it_affects() {
    let repo = Sandbox::with(&[("first", &Tiny::new())]);
    let kept = repo.packs();
    repo.write("second", "other bytes");
    repo.ok("commit -m Add second");
    repo.packs().iter().filter(|pack| !kept.contains(pack)).for_each(|pack| fs::remove_file(pack).unwrap());
    assert_eq!(repo.run("fsck --json").is(1, &[]).json()["affected"], serde_json::json!(["second"]));
}

#[test]
fn an_edited_or_newer_record_is_refused_by_name() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    let sidecar = String::from_utf8(repo.read("model.meta.json")).unwrap();
    repo.write("model.meta.json", sidecar.replace("\"kind\": \"model\"", "\"kind\": \"gguf\""));
    repo.refuses_to("status", &["model.meta.json", "does not hash to its id"]);
    repo.run("fsck").is(1, &["model.meta.json"]);
    repo.write("model.meta.json", sidecar.replace("\"scruple\": 1", "\"scruple\": 2"));
    repo.refuses_to("status", &["format 2", "upgrade"]);
}

#[test]
fn a_record_cannot_write_outside_its_folder() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    let mut statement = Statement::clone(&Record::parse(repo.read("model.meta.json"), "").unwrap());
    let Product::Artifact(artifact) = &mut statement.result else { panic!("a sidecar holds an artifact") };
    artifact.files[0].path = "../../escaped".into();
    artifact.id = artifact_id(artifact.files.iter().map(|file| (file.path.as_str(), file.id)));
    repo.write("model.meta.json", Record::new(statement).bytes());
    repo.refuses_to("checkout --force", &["../../escaped", "not allowed"]);
}

fn large(repo: &Sandbox, name: &str, seed: u64) -> Vec<u8> {
    let bytes: Vec<u8> = noise(seed, "large", 3 << 20, 1.0).iter().flat_map(|value| value.to_le_bytes()).collect();
    repo.write(name, &bytes);
    bytes
}

#[test]
fn a_failed_write_leaves_the_repository_as_it_was() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    large(&repo, "big", 1);
    let limited = format!("trap '' XFSZ; ulimit -f 1024; exec {} commit -m Add big", env!("CARGO_BIN_EXE_scruple"));
    repo.refuses(
        |repo| Sandbox::finish(repo.command("sh").args(["-c", &limited])),
        4,
        &["cannot write", ".git/scruple"],
    );
    repo.ok("commit -m Add big");
}

#[test]
fn a_kill_at_any_moment_needs_no_repair() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    for round in 0..8 {
        let bytes = large(&repo, "../big", round);
        let import = format!("import ../big -o big{round}");
        let mut child = repo.scruple().args(import.split(' ')).stdout(std::process::Stdio::null()).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(5 + 4 * round * round));
        child.kill().and_then(|()| child.wait()).unwrap();
        repo.ok("fsck");
        repo.ok(&import);
        assert!(repo.read(&format!("big{round}")) == bytes);
    }
    assert_eq!(repo.git("status --porcelain"), "");
    assert!(tree(&repo.path(".git/scruple/tmp")).is_empty());
}

#[test]
fn a_file_that_is_still_being_written_is_refused() {
    use std::os::unix::fs::FileExt;
    use std::sync::atomic::{AtomicBool, Ordering};
    let repo = Sandbox::new();
    large(&repo, "growing", 1);
    let (file, stop) = (fs::File::options().write(true).open(repo.path("growing")).unwrap(), AtomicBool::new(false));
    let run = std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..=u8::MAX)
                .cycle()
                .take_while(|_| !stop.load(Ordering::Relaxed))
                .for_each(|byte| file.write_all_at(&[byte], 0).unwrap())
        });
        let run = repo.run("add growing");
        stop.store(true, Ordering::Relaxed);
        run
    });
    run.is(2, &["changed while it was being read"]);
    assert!(repo.packs().is_empty());
}
