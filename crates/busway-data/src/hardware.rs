//! The PCIe links of common cards, from their makers' specifications.

use crate::Link;

/// Each entry has a PCIe generation, a width and the cards that have them.
const CARDS: &[(u8, u8, &[&str])] = &[
    (3, 4, &["GT 1030"]),
    (
        3,
        16,
        &[
            "GTX 1060",
            "GTX 1070",
            "GTX 1070 Ti",
            "GTX 1080",
            "GTX 1080 Ti",
            "GTX 1650",
            "GTX 1660",
            "GTX 1660 Ti",
        ],
    ),
    (3, 16, &["RTX 2060", "RTX 2070", "RTX 2080", "RTX 2080 Ti", "P40", "P100", "V100", "T4"]),
    (4, 8, &["RTX 3050", "RTX 4060", "RTX 4060 Ti", "A2", "RX 6600", "RX 6600 XT", "RX 7600"]),
    (
        4,
        16,
        &[
            "RTX 3060",
            "RTX 3060 Ti",
            "RTX 3070",
            "RTX 3070 Ti",
            "RTX 3080",
            "RTX 3080 Ti",
            "RTX 3090",
            "RTX 3090 Ti",
        ],
    ),
    (
        4,
        16,
        &[
            "RTX 4070",
            "RTX 4070 Ti",
            "RTX 4080",
            "RTX 4090",
            "RTX A4000",
            "RTX A5000",
            "RTX A6000",
            "RTX 6000 Ada",
        ],
    ),
    (
        4,
        16,
        &["A10", "A30", "A40", "A100", "L4", "L40", "L40S", "RX 6800", "RX 7900 XT", "RX 7900 XTX"],
    ),
    (4, 8, &["Arc A310", "Arc A380", "Arc B570", "Arc B580"]),
    (4, 16, &["Arc A580", "Arc A750", "Arc A770"]),
    (5, 8, &["RTX 5050", "RTX 5060", "RTX 5060 Ti"]),
    (
        5,
        16,
        &[
            "RTX 5070",
            "RTX 5070 Ti",
            "RTX 5080",
            "RTX 5090",
            "RTX PRO 6000",
            "H100",
            "H200",
            "B200",
        ],
    ),
];

/// Words that do not change which link a card has.
const IGNORED_WORDS: [&str; 12] = [
    "intel",
    "graphics",
    "nvidia",
    "geforce",
    "tesla",
    "amd",
    "radeon",
    "rtx",
    "gtx",
    "super",
    "pcie",
    "generation",
];

/// A desktop or server card's proper name and link. Laptop parts vary, and are not known.
pub fn card(name: &str) -> Option<(&'static str, Link)> {
    // lspci gives the chip, and then the card in brackets.
    let brackets = name.split('[').skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
    [name].into_iter().chain(brackets).find_map(card_of_model)
}

fn card_of_model(name: &str) -> Option<(&'static str, Link)> {
    let wanted = normalised(name);
    CARDS.iter().find_map(|&(generation, width, names)| {
        Some((
            *names.iter().find(|name| normalised(name) == wanted)?,
            Link::new(generation, width)?,
        ))
    })
}

/// As [`card`], for a name with a board's details after it, such as `NVIDIA A100-SXM4-80GB`.
pub fn card_named_like(name: &str) -> Option<(&'static str, Link)> {
    let ends = name.rmatch_indices([' ', '-']).map(|found| found.0);
    [name.len()].into_iter().chain(ends).take(12).find_map(|end| card(&name[..end]))
}

fn normalised(name: &str) -> String {
    let name = name.to_lowercase();
    let is_board_detail = |word: &&str| {
        word.starts_with("hbm")
            || word.starts_with("sxm")
            || word.strip_suffix("gb").is_some_and(|size| size.parse::<u8>().is_ok())
    };
    let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !is_board_detail(word));
    IGNORED_WORDS.iter().fold(words.collect::<String>(), |name, word| name.replace(word, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_found_as_people_name_them() {
        for name in ["RTX 5060 Ti", "rtx5060ti", "NVIDIA GeForce RTX 5060 Ti 16GB", "5060-ti"] {
            assert_eq!(card(name), Some(("RTX 5060 Ti", Link::new(5, 8).unwrap())), "{name}");
        }
        assert_eq!(card("NVIDIA H100 80GB HBM3").map(|card| card.0), Some("H100"));
        assert_eq!(card("NVIDIA A100-SXM4-80GB").map(|card| card.0), Some("A100"));
        assert_eq!(card("Intel Corporation DG2 [Arc A750]").map(|card| card.0), Some("Arc A750"));
        assert_eq!(card("AD106M [GeForce RTX 4070 Max-Q / Mobile]"), None);
        assert_eq!([card("RTX 4070 Laptop GPU"), card("RTX"), card("A1000")], [None; 3]);
    }
}
