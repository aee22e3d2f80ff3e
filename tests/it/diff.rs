use crate::sandbox::Sandbox;
use crate::tiny::{Tiny, UP, Weight};

#[test]
fn figures_match_their_definitions() {
    let with = |values: [f32; 4]| {
        Tiny::new().edited(|model| {
            _ = model
                .weights
                .insert("extra.0.w".into(), Weight { values: values.into(), ..Weight::random(0, "", &[4]) })
        })
    };
    let repo = Sandbox::with(&[("a", &with([3.0, 4.0, 0.0, 0.0])), ("b", &with([3.0, 4.0, 12.0, 0.0]))]);
    let diff = repo.json("diff a b");
    let changed: Vec<_> =
        diff["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["status"] != "same").collect();
    let layer = diff["layers"].as_array().unwrap().iter().find(|layer| layer["name"] == "extra.0").unwrap();
    assert_eq!(changed.len(), 1);
    for entry in [changed[0], layer] {
        let figures =
            ["cosine", "relative_l2", "largest_change", "equal_share"].map(|key| entry[key].as_f64().unwrap() as f32);
        crate::tiny::assert_close(&figures, &[5.0 / 13.0, 12.0 / 5.0, 12.0, 0.75], 1e-6);
    }
}

#[test]
fn settings_tokens_and_shapes_are_shown() {
    let grown = Tiny::new().with_rows(264, &["<tool>"]).edited(|model| model.config["rope_theta"] = 5.into());
    let repo = Sandbox::with(&[("a", &Tiny::new()), ("b", &grown)]);
    repo.write("b/chat_template.jinja", "{{ messages }}");
    repo.ok("diff a b")
        .is(0, &["rope_theta: 1000.0 -> 5", "1 token added: <tool>", "260x32 to 264x32", "chat_template: (unset)"]);
    repo.ok("diff a a").is(0, &["same bytes"]);
}

#[test]
fn one_path_shows_its_unsaved_edits() {
    let repo = Sandbox::with(&[("a", &Tiny::new())]);
    Tiny::new().edited(|model| model.values(UP)[0] += 1.0).write(&repo.path("a"));
    repo.ok("diff a").is(0, &[UP, "1 of 20"]);
}

#[test]
fn a_checkpoint_is_compared_with_its_gguf_tensor_by_tensor() {
    let repo = Sandbox::with(&[("a", &Tiny::new())]);
    repo.ok("quantize a --type Q8_0 -o a.gguf");
    let total = &repo.json("diff a a.gguf")["total"];
    assert!((1e-4..1e-2).contains(&total["relative_l2"].as_f64().unwrap()), "{total}");
}
