//! `fuse` and `graft`.

use candle_core::quantized::GgmlDType;
use scruple::format::output::OutputTensor;
use scruple::format::{Description, Files, Model, TensorInfo, gguf};

use crate::quantize::Gguf;
use crate::sandbox::Sandbox;
use crate::tiny::{Tiny, Weight, Weights, assert_close, safetensors_of};

fn donors() -> Sandbox {
    let base = Tiny::with_layers(4);
    let far = base
        .tuned(2)
        .edited(|model| model.values("model.layers.2.mlp.up_proj.weight").iter_mut().for_each(|value| *value *= 1.15));
    let repo = Sandbox::with(&[("ma", &base), ("mb", &base.tuned(1)), ("mc", &far)]);
    "abc".chars().for_each(|letter| _ = repo.ok(&format!("convert m{letter} -o {letter}.gguf --no-verify")));
    repo
}

const FUSE: &str = "fuse a.gguf --donor b=b.gguf --donor C=c.gguf -o out.gguf";

#[test]
fn blocks_and_tissues_come_from_their_donors() {
    let repo = donors();
    repo.ok(&format!(
        "{FUSE} --map 2-1:B:ffn,3:c:ln,2:c:attn --soup 0 --soup-from a,c --expect 1-2:b:ffn,2:c:attn,3:c:ln"
    ))
    .is(0, &[": PASS"]);
    let [a, b, c, out] = ["a", "b", "c", "out"].map(|name| Gguf::open(&repo, &format!("{name}.gguf")));
    let origins = [
        ("blk.1.ffn_up", &b),
        ("blk.1.ffn_norm", &b),
        ("blk.1.attn_q", &a),
        ("blk.2.ffn_down", &b),
        ("blk.2.attn_norm", &c),
        ("blk.3.attn_norm", &c),
        ("blk.3.ffn_norm", &c),
        ("blk.3.ffn_up", &a),
        ("token_embd", &a),
        ("output_norm", &a),
    ];
    for (stem, donor) in origins {
        assert_eq!(out.values(&format!("{stem}.weight")), donor.values(&format!("{stem}.weight")), "{stem}");
    }
    let soup = "blk.0.attn_q.weight";
    assert_close(
        &out.values(soup),
        &a.values(soup).iter().zip(c.values(soup)).map(|(a, c)| (a + c) / 2.0).collect::<Vec<_>>(),
        1e-7,
    );
    assert_eq!(repo.json("show out.gguf")["inputs"].as_array().unwrap().len(), 3);
    assert_eq!(
        repo.json(&format!("{FUSE} --interleave --soup 3 --dry-run"))["blocks"],
        serde_json::json!({ "1": "b", "3": "mean of a, b, c" })
    );
}

#[test]
fn a_map_that_is_not_what_was_meant_is_refused() {
    let repo = donors();
    let expect = format!("{FUSE} --map 1:b,2:b:ffn --expect 2:b:attn,3:c,9:b");
    repo.refuses_to(
        &expect,
        &[
            "block 1: expected a, resolved to b",
            "block 2: expected b:attn, resolved to b:ffn",
            "block 3: expected c, resolved to a",
            "no such block",
        ],
    );
    let cases = [
        ("--map 4:b", "no block 4"),
        ("--map 1:d", "no donor \"d\""),
        ("--map 1:b:fnn", "did you mean `ffn`"),
        ("--map 1:b:ssm", "no ssm tensors"),
        ("--map 1:b,1:c:ln", "from both"),
        ("--map 1:b --soup 0-1", "both --soup and --map"),
        ("", "no block comes from a donor"),
    ];
    for (options, cause) in cases {
        repo.refuses_to(&format!("{FUSE} {options}"), &[cause]);
    }
    Tiny::with_layers(4).with_rows(264, &[]).write(&repo.path("grown"));
    repo.ok("convert grown -o grown.gguf");
    repo.ok("quantize mb --type Q8_0 -o packed.gguf");
    repo.refuses_to("fuse a.gguf --donor b=grown.gguf --map 1:b -o out.gguf", &["260x32", "264x32"]);
    repo.refuses_to("fuse a.gguf --donor b=packed.gguf --map 1:b -o out.gguf", &["F32", "Q8_0"]);
    repo.refuses_to("fuse packed.gguf --donor b=packed.gguf --soup 1 -o out.gguf", &["cannot be averaged"]);
}

#[test]
fn the_proposed_map_takes_the_blocks_that_moved_most() {
    assert_eq!(donors().json(&format!("{FUSE} --propose 1"))["map"], "2:c");
}

/// A Qwen3.5 trunk of one linear and one full layer, with Tiny's vocabulary.
fn write_trunk(repo: &Sandbox) {
    repo.ok("convert tiny -o tiny.gguf");
    let Description::Gguf(mut metadata) =
        Model::open(scruple::repo::read_files(&repo.path("tiny.gguf")).unwrap()).unwrap().description
    else {
        panic!("not GGUF")
    };
    metadata.0.iter_mut().for_each(|(key, _)| *key = key.replace("llama.", "qwen35."));
    metadata.set("general.architecture", "qwen35");
    metadata.set("qwen35.attention.recurrent_layers", gguf::Value::flags([true, false]));
    [("conv_kernel", 4_u32), ("state_size", 8), ("group_count", 2), ("time_step_rank", 2), ("inner_size", 16)]
        .into_iter()
        .for_each(|(key, size)| metadata.set(&format!("qwen35.ssm.{key}"), size));
    let tensor = |name: &str, shape: &[usize]| {
        OutputTensor::from_values(
            TensorInfo { name: name.into(), dtype: scruple::tensor::Dtype::F32, shape: shape.into() },
            Weight::random(0, name, shape).values,
        )
    };
    let outline = Model::new(
        Files::default(),
        Description::Gguf(metadata.clone()),
        vec![tensor("token_embd.weight", &[260, 32]).into_tensor()],
    )
    .unwrap();
    let slots = scruple::arch::Network::open(&outline).unwrap().slots;
    let file = gguf::file(
        "",
        &metadata,
        slots.iter().filter(|slot| slot.required).map(|slot| tensor(&slot.gguf, &slot.shape)).collect(),
    );
    repo.write("trunk.gguf", file.read_vec(0, file.size() as usize).unwrap());
}

fn head(width: usize) -> Weights {
    let norms = [
        "norm",
        "pre_fc_norm_embedding",
        "pre_fc_norm_hidden",
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
    ];
    let layer = [
        ("self_attn.q_proj", vec![64, 32]),
        ("self_attn.k_proj", vec![16, 32]),
        ("self_attn.v_proj", vec![16, 32]),
        ("self_attn.o_proj", vec![32, 32]),
        ("self_attn.q_norm", vec![8]),
        ("self_attn.k_norm", vec![8]),
        ("mlp.gate_proj", vec![64, 32]),
        ("mlp.up_proj", vec![64, 32]),
        ("mlp.down_proj", vec![32, 64]),
    ];
    let outer =
        norms.map(|name| (name.to_owned(), vec![32])).into_iter().chain([("fc".into(), vec![width, 2 * width])]);
    let shapes = outer.chain(layer.map(|(name, shape)| (format!("layers.0.{name}"), shape)));
    shapes.map(|(name, shape)| (format!("mtp.{name}.weight"), Weight::random(1, &name, &shape))).collect()
}

#[test]
fn a_head_is_appended_and_the_trunk_is_untouched() {
    let repo = Sandbox::with(&[("tiny", &Tiny::new())]);
    write_trunk(&repo);
    repo.write("head.safetensors", safetensors_of(&head(32)));
    repo.write("wide.safetensors", safetensors_of(&head(48)));
    repo.refuses_to("graft trunk.gguf --head wide.safetensors -o out.gguf", &["mtp.fc.weight is 48x96", "32x64"]);
    repo.refuses_to("graft trunk.gguf --head tiny -o out.gguf", &["tiny has no mtp."]);
    repo.refuses_to("graft tiny.gguf --head head.safetensors -o out.gguf", &["no MTP head for llama"]);
    repo.ok("graft trunk.gguf --head head.safetensors -o out.gguf").is(0, &[": PASS", "MTP head"]);

    let (trunk, out) = (Gguf::open(&repo, "trunk.gguf"), Gguf::open(&repo, "out.gguf"));
    assert!(trunk.content.tensor_infos.keys().all(|name| out.values(name) == trunk.values(name)));
    assert_eq!(out.content.tensor_infos.len(), trunk.content.tensor_infos.len() + 15);
    assert_eq!(
        ["blk.2.nextn.eh_proj.weight", "blk.2.attn_q_norm.weight", "blk.2.ffn_up.weight"].map(|name| out.dtype(name)),
        [GgmlDType::F32, GgmlDType::F32, GgmlDType::BF16]
    );
    assert_eq!(
        out.values("blk.2.nextn.hnorm.weight"),
        head(32)["mtp.pre_fc_norm_hidden.weight"].values.iter().map(|value| value + 1.0).collect::<Vec<_>>()
    );
    let key = |name: &str| &out.content.metadata[&format!("qwen35.{name}")];
    assert_eq!(
        (key("block_count").to_u32().unwrap(), key("attention.recurrent_layers").to_vec().unwrap().len()),
        (3, 3)
    );

    assert_eq!(
        repo.json("graft trunk.gguf --head out.gguf --nextn head.safetensors -o again.gguf")["id"],
        repo.id("out.gguf")
    );
    repo.refuses_to("graft out.gguf --head head.safetensors -o twice.gguf", &["has one already"]);
}
