//! llama.cpp's named mixes of types, such as Q4_K_M.

use super::Source;
use crate::format::{TensorInfo, gguf};
use crate::tensor::Dtype::{self, *};
use crate::tensor::layer_of;
use crate::text;

#[derive(Debug, PartialEq)]
pub struct Mix {
    pub name: &'static str,
    /// Its value of `general.file_type`.
    pub label: u32,
    /// The type of every matrix that no rule raises or lowers.
    pub base: Dtype,
}

macro_rules! mixes {
    ($($name:literal $label:literal $base:ident,)*) => { &[$(Mix { name: $name, label: $label, base: $base }),*] };
}

static MIXES: &[Mix] = mixes![
    "Q8_0" 7 Q8_0, "Q6_K" 18 Q6_K, "Q5_K_M" 17 Q5_K, "Q5_K_S" 16 Q5_K, "Q5_1" 9 Q5_1, "Q5_0" 8 Q5_0,
    "Q4_K_M" 15 Q4_K, "Q4_K_S" 14 Q4_K, "Q4_1" 3 Q4_1, "Q4_0" 2 Q4_0, "IQ4_NL" 25 IQ4_NL, "IQ4_XS" 30 IQ4_XS,
    "Q3_K_M" 12 Q3_K, "Q3_K_S" 11 Q3_K, "Q3_K_L" 13 Q3_K, "Q2_K" 10 Q2_K, "Q2_K_S" 21 Q2_K,
    "IQ3_S" 26 IQ3_S, "IQ3_M" 27 IQ3_S, "IQ3_XS" 22 IQ3_S, "IQ3_XXS" 23 IQ3_XXS,
    "IQ2_M" 29 IQ2_S, "IQ2_XS" 20 IQ2_XS, "IQ2_S" 28 IQ2_XS, "IQ2_XXS" 19 IQ2_XXS, "IQ1_M" 31 IQ1_M, "IQ1_S" 24 IQ1_S,
    "BF16" 32 BF16, "F16" 1 F16, "F32" 0 F32,
];

/// What is written for a row that the wanted type's blocks do not divide.
pub fn fitting(wanted: Dtype, row: usize) -> Dtype {
    let narrower = match wanted {
        Q2_K | Q3_K => Q4_0,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        _ => IQ4_NL,
    };
    [wanted, narrower].into_iter().find(|dtype| row.is_multiple_of(dtype.block_elements())).unwrap_or(F16)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Output,
    Embedding,
    Query,
    Key,
    Value,
    AttentionOutput,
    Down,
    Up,
    Gate,
    Other,
}

impl Role {
    fn of(name: &str, is_tied: bool) -> Self {
        let parts = [
            ("attn_qkv.weight", Self::Value),
            ("attn_qkv_gate.weight", Self::Value),
            ("attn_kv_b.weight", Self::Value),
            ("attn_v.weight", Self::Value),
            ("attn_k.weight", Self::Key),
            ("attn_q.weight", Self::Query),
            ("attn_output.weight", Self::AttentionOutput),
            ("ffn_up", Self::Up),
            ("ffn_gate", Self::Gate),
            ("ffn_down", Self::Down),
        ];
        match name {
            "token_embd.weight" | "per_layer_token_embd.weight" if !is_tied => Self::Embedding,
            "token_embd.weight" | "per_layer_token_embd.weight" | "output.weight" => Self::Output,
            _ => parts.into_iter().find(|(part, _)| name.contains(part)).map_or(Self::Other, |(_, role)| role),
        }
    }
}

/// What the rules ask about the model as a whole.
struct Traits {
    is_falcon: bool,
    is_70b: bool,
    /// Four or more query heads share each key head.
    shares_keys: bool,
    experts: usize,
    has_imatrix: bool,
}

/// A tensor's place among those of its role.
#[derive(Clone, Copy)]
struct Place {
    at: usize,
    of: usize,
}

impl Place {
    fn is_early(self) -> bool {
        self.at < self.of / 8
    }

    fn is_late(self) -> bool {
        self.at >= 7 * self.of / 8
    }

    fn is_favoured(self) -> bool {
        self.is_early() || self.is_late() || (self.at - self.of / 8) % 3 == 2
    }
}

impl Mix {
    /// `Q4_K` and the like mean their medium mix, as for llama-quantize.
    pub fn named(name: &str) -> Result<&'static Self, String> {
        let find = |name: &str| MIXES.iter().find(|mix| mix.name.eq_ignore_ascii_case(name));
        let found = find(name.trim()).or_else(|| find(&format!("{}_M", name.trim())));
        found.ok_or_else(|| text::suggest(&name.to_uppercase(), MIXES.iter().map(|mix| mix.name)))
    }

    /// The label for a file that is mostly of this type.
    pub fn label_for(dtype: Dtype) -> u32 {
        MIXES.iter().find(|mix| mix.base == dtype).map_or(0, |mix| mix.label)
    }

    fn is_tiny(&self) -> bool {
        matches!(self.base, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S)
    }

    fn in_tiny_mix(&self, role: Role, place: Place, model: &Traits) -> Dtype {
        let is_roomy = matches!(self.name, "IQ2_S" | "IQ2_M");
        let raised = if is_roomy { IQ3_S } else { Q2_K };
        match role {
            Role::Value if model.shares_keys || model.experts >= 4 => Q4_K,
            Role::Value | Role::Embedding => raised,
            Role::Key if model.experts == 8 => Q4_K,
            Role::Down if place.is_early() => raised,
            Role::AttentionOutput if model.experts == 8 => Q5_K,
            Role::AttentionOutput if is_roomy => IQ3_S,
            Role::AttentionOutput if matches!(self.base, IQ1_S | IQ1_M) => IQ2_XXS,
            _ => self.base,
        }
    }

    fn for_value(&self, place: Place, model: &Traits) -> Dtype {
        let wanted = match self.name {
            _ if model.experts == 8 => Q8_0,
            "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if model.shares_keys => Q4_K,
            "IQ4_NL" | "IQ4_XS" if model.shares_keys => Q5_K,
            "Q2_K" => Q3_K,
            "IQ3_XXS" if !model.has_imatrix => IQ3_S,
            "Q3_K_M" if place.at < 2 => Q5_K,
            "IQ3_M" | "Q3_K_M" => Q4_K,
            "Q3_K_L" => Q5_K,
            "Q4_K_S" if place.at < 4 => Q5_K,
            "Q4_K_M" | "Q5_K_M" if place.is_favoured() => Q6_K,
            _ => self.base,
        };
        if model.is_70b && matches!(wanted, Q3_K | Q4_K) { Q5_K } else { wanted }
    }

    fn for_down(&self, place: Place, model: &Traits) -> Dtype {
        let (is_first, is_early) = (place.at < place.of / 16, place.is_early());
        match self.name {
            "Q2_K" => Q3_K,
            "Q2_K_S" | "IQ3_M" if is_early => Q4_K,
            "IQ3_M" if model.experts == 8 && place.is_favoured() => Q4_K,
            "IQ3_XXS" if !model.has_imatrix => {
                if is_early {
                    Q4_K
                } else {
                    Q3_K
                }
            }
            "Q3_K_M" if is_first => Q5_K,
            "Q3_K_M" if !model.is_falcon || place.is_favoured() => Q4_K,
            "Q3_K_L" => {
                if model.is_falcon {
                    Q4_K
                } else {
                    Q5_K
                }
            }
            "Q4_K_M" if model.is_falcon && !is_first && place.is_favoured() => Q5_K,
            "Q4_K_M" | "Q5_K_M" if place.is_favoured() => Q6_K,
            "IQ4_NL" | "IQ4_XS" if is_early && !model.has_imatrix => Q5_K,
            "Q4_K_S" if is_early && !model.is_falcon => Q5_K,
            "Q4_0" if is_early && model.has_imatrix => Q4_1,
            "Q5_0" if is_early && model.has_imatrix => Q5_1,
            _ => self.base,
        }
    }

    fn for_attention_output(&self, model: &Traits) -> Dtype {
        match self.name {
            "Q3_K_L" if model.is_falcon => Q4_K,
            _ if model.is_falcon => self.base,
            "Q2_K_S" | "Q3_K_L" if model.experts == 8 => self.base,
            _ if model.experts == 8 && matches!(self.base, Q2_K | Q3_K | Q4_K | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS) => {
                Q5_K
            }
            "Q2_K" => Q3_K,
            "IQ3_XXS" => IQ3_S,
            "Q3_K_M" | "IQ3_M" => Q4_K,
            "Q3_K_L" => Q5_K,
            _ => self.base,
        }
    }

    fn wanted(&self, info: &TensorInfo, role: Role, place: Place, model: &Traits) -> Dtype {
        match (role, self.name) {
            _ if !self.base.is_quantized() => self.base,
            (Role::Output, _)
                if model.is_falcon
                    || self.base == Q8_0
                    || !info.row_len().is_multiple_of(self.base.block_elements()) =>
            {
                Q8_0
            }
            (Role::Output, _) => {
                if self.is_tiny() || self.base == IQ3_XXS {
                    Q5_K
                } else {
                    Q6_K
                }
            }
            _ if self.is_tiny() => self.in_tiny_mix(role, place, model),
            (Role::Value, _) => self.for_value(place, model),
            (Role::Down, _) => self.for_down(place, model),
            (Role::AttentionOutput, _) => self.for_attention_output(model),
            (Role::Embedding, "IQ3_XXS") => IQ3_S,
            (Role::Key, _) if model.experts == 8 => Q8_0,
            (Role::Key | Role::Query, "IQ3_XS") => IQ3_XXS,
            (Role::Key | Role::Query, "IQ3_XXS") => IQ2_S,
            (Role::Up | Role::Gate, "IQ3_XS") if !place.is_early() && !place.is_late() => IQ3_XXS,
            _ => self.base,
        }
    }

    /// The type that the mix wants for each tensor, before any fallback.
    pub(super) fn types(&self, source: &Source, has_imatrix: bool) -> Vec<Dtype> {
        let (tensors, architecture, layers) =
            (source.model.tensors(), source.architecture(), source.count("block_count"));
        let heads = source.count("attention.head_count");
        let group = heads.checked_div(source.count("attention.head_count_kv")).unwrap_or(1);
        let traits = Traits {
            is_falcon: architecture == "falcon",
            is_70b: layers == 80
                && (matches!(&*architecture, "qwen2" | "olmo" | "deci") || architecture == "llama" && group > 1),
            shares_keys: group >= 4,
            experts: source.count("expert_count"),
            has_imatrix,
        };
        let is_tied = source.model.tensor("output.weight").is_none();
        let roles: Vec<_> = tensors.iter().map(|tensor| Role::of(&tensor.info.name, is_tied)).collect();
        let values = roles.iter().filter(|&&role| role == Role::Value).count();

        let layer = |at: usize| layer_of(&tensors[at].info.name).map(|(_, layer, _)| layer);
        let mut order: Vec<_> = (0..tensors.len()).filter(|&at| gguf::takes_main_type(&tensors[at].info)).collect();
        order.sort_by_key(|&at| (layer(at), &tensors[at].info.name));
        let (mut types, mut seen): (Vec<_>, _) =
            (tensors.iter().map(|tensor| tensor.info.dtype).collect(), [0; Role::Other as usize + 1]);
        for at in order {
            let (role, counted) = (roles[at], seen[roles[at] as usize]);
            seen[role as usize] += 1;
            let place = match role {
                Role::Value => Place { at: counted, of: values },
                // A layer of experts may have several tensors of one role.
                _ if traits.experts > 1 && !self.is_tiny() => Place { at: layer(at).unwrap_or(counted), of: layers },
                _ => Place { at: counted, of: layers },
            };
            types[at] = self.wanted(&tensors[at].info, role, place, &traits);
        }
        types
    }
}
