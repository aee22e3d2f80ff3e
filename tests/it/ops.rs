//! The public tensor operations, against values worked out by hand.

use std::collections::BTreeMap;

use scruple::random::Stream;
use scruple::tensor::Dtype::{self, BF16, F16, F32};
use scruple::tensor::ops::{self, Array, Norm, Sign};

use crate::tiny::assert_close;

fn array(dtype: Dtype, shape: &[usize], values: &[f32]) -> Array {
    Array::new(dtype, shape, values.into()).unwrap()
}

fn vector(values: &[f32]) -> Array {
    array(F32, &[values.len()], values)
}

#[test]
fn shapes_broadcast_and_types_promote() {
    let (column, row) = (array(F16, &[2, 1, 1], &[10.0, 20.0]), array(BF16, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    assert_eq!(
        ops::sub(&column, &row).unwrap(),
        array(F32, &[2, 2, 3], &[9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 19.0, 18.0, 17.0, 16.0, 15.0, 14.0])
    );
    assert_eq!(
        ops::add(&array(F16, &[], &[2048.0]), &array(F16, &[2], &[1.0, 3.0])).unwrap(),
        array(F16, &[2], &[2048.0, 2052.0])
    );
    assert_eq!(ops::add(&array(F32, &[0, 1], &[]), &vector(&[1.0, 2.0])).unwrap().shape(), [0, 2]);
    assert!(ops::add(&row, &vector(&[1.0, 2.0])).unwrap_err().message.contains("2x3 and 2"));
    assert!(Array::new(F32, [3], vec![1.0]).is_err() && Array::new(Dtype::I8, [1], vec![1.0]).is_err());
}

#[test]
fn scalars_are_cast_unless_that_overflows() {
    assert_eq!(ops::scalar_mul(&array(BF16, &[1], &[3.0]), 1.003).values(), [3.0]);
    assert_eq!(ops::rescale(&array(F16, &[2], &[0.125, 0.0]), 131_072.0).values(), [16384.0, 0.0]);
}

#[test]
fn averages_are_computed_wide_and_cast_once() {
    let (a, b) = (array(F16, &[1], &[60000.0]), array(F16, &[2], &[60000.0, 0.0]));
    assert_eq!(ops::weighted_average(&a, &b, 0.25, F32).unwrap(), vector(&[60000.0, 15000.0]));
    assert_eq!(ops::lerp(&a, &b, 0.25, F16).unwrap(), array(F16, &[2], &[60000.0, 45000.0]));
    assert!(ops::lerp(&a, &b, 1.5, F32).is_err() && ops::weighted_average(&a, &b, f64::NAN, F32).is_err());
}

#[test]
fn slerp_follows_the_arc_and_falls_back_on_a_line() {
    let slerp = |a: &[f32], b: &[f32], t| ops::slerp(&vector(a), &vector(b), t, F32).unwrap();
    assert_close(slerp(&[1.0, 0.0], &[0.0, 2.0], 1.0 / 3.0).values(), &[0.75_f32.sqrt(), 1.0], 1e-6);
    assert_eq!(slerp(&[1.0, 2.0], &[3.0, 6.0], 0.5).values(), [2.0, 4.0]);
    assert_eq!(slerp(&[1.0, 2.0], &[-1.0, -2.0], 0.25).values(), [0.5, 1.0]);
    assert!(ops::slerp(&vector(&[1.0]), &vector(&[1.0, 2.0]), 0.5, F32).is_err());
}

#[test]
fn normalization_neither_overflows_nor_divides_by_zero() {
    let a = array(F16, &[2], &[30000.0, -40000.0]);
    for (norm, expected) in
        [(Norm::L1, [3.0 / 7.0, -4.0 / 7.0]), (Norm::L2, [0.6, -0.8]), (Norm::Infinity, [0.75, -1.0])]
    {
        assert_close(ops::normalize(&a, norm).values(), &expected, 1e-3);
        assert_eq!(ops::normalize(&vector(&[0.0]), norm).values(), [0.0]);
    }
}

#[test]
fn masks_keep_the_right_values() {
    let sparse = ops::sparsify(&vector(&[1.0; 10_000]), 0.75, &Stream::new(1, "test")).unwrap();
    let kept = sparse.values().iter().filter(|&&value| value == 4.0).count();
    assert!(
        (2284..2716).contains(&kept) && sparse.values().iter().filter(|&&value| value == 0.0).count() == 10_000 - kept
    );
    assert!(ops::sparsify(&sparse, 1.0, &Stream::new(1, "test")).is_err());
    let masked =
        [Sign::Positive, Sign::Negative, Sign::Zero].map(|sign| ops::sign_mask(&vector(&[2.0, -3.0, 0.0]), sign));
    assert_eq!(masked, [vector(&[2.0, 0.0, 0.0]), vector(&[0.0, -3.0, 0.0]), vector(&[0.0; 3])]);
}

#[test]
fn slicing_undoes_joining_and_layers_are_selected_by_number() {
    let (a, b) = (array(F32, &[2, 2], &[1.0, 2.0, 4.0, 5.0]), array(F32, &[2, 1], &[3.0, 6.0]));
    let joined = ops::concat(&a, &b, 1).unwrap();
    assert_eq!(joined, array(F32, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
    assert_eq!(
        (ops::slice(&joined, 1, 2..3).unwrap(), ops::slice(&joined, 0, 1..2).unwrap()),
        (b.clone(), array(F32, &[1, 3], &[4.0, 5.0, 6.0]))
    );
    assert!(
        [
            ops::concat(&a, &b, 0),
            ops::concat(&a, &a.cast(F16).unwrap(), 0),
            ops::concat(&a, &vector(&[1.0]), 0),
            ops::slice(&a, 1, 1..3)
        ]
        .iter()
        .all(Result::is_err)
    );

    let state: BTreeMap<String, u8> =
        ["h.1.w", "h.10.w", "h.2.w", "wte"].map(String::from).into_iter().zip(0..).collect();
    assert_eq!(ops::select_layers(&state, &[1, 2]).unwrap().into_values().collect::<Vec<_>>(), [0, 2]);
    assert!(ops::select_layers(&state, &[3]).is_err());
}
