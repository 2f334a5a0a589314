"""The `bottom-up` extractor: the Visual Genome detector whose features UNITER was trained on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
from PIL import Image
from torch.nn import functional
from torch.nn.functional import interpolate, pad
from torchvision.ops import box_convert, box_iou, clip_boxes_to_image, nms, roi_pool
from torchvision.transforms.functional import pil_to_tensor

from .errors import UserError
from .extractor_base import Extractor, setting
from .model_names import read_weights, weights_file
from .photo import Size
from .regions import Regions

# Visual Genome's labels (Krishna et al. 2017), as chosen by Anderson et al. (2018). A data file would not travel with
# a checkpoint's code.
OBJECT_NAMES = """
yolk, goal, bathroom, macaroni, umpire, toothpick, alarm clock, ceiling fan, photos, parrot, tail fin, birthday cake,
calculator, catcher, toilet, batter, stop sign, cone, microwave, skateboard ramp, tea, dugout, products, halter,
kettle, kitchen, refrigerator, ostrich, bathtub, blinds, court, urinal, knee pads, bed, flamingo, giraffe, helmet,
giraffes, tennis court, motorcycle, laptop, tea pot, horse, television, shorts, manhole, dishwasher, jeans, sail,
monitor, man, shirt, car, cat, garage door, bus, radiator, tights, sailboat, racket, plate, rock wall, beach, trolley,
ocean, headboard, tea kettle, wetsuit, tennis racket, sink, train, keyboard, sky, match, train station, stereo, bats,
tennis player, toilet brush, lighter, pepper shaker, gazebo, hair dryer, elephant, toilet seat, zebra, skateboard,
zebras, floor lamp, french fries, woman, player, tower, bicycle, magazines, christmas tree, umbrella, cow, pants, bike,
field, living room, latch, bedroom, grape, castle, table, swan, blender, orange, teddy bear, net, meter,
baseball field, runway, screen, ski boot, dog, clock, hair, avocado, highway, skirt, frisbee, parasail, desk, pizza,
mouse, sign, shower curtain, polar bear, airplane, jersey, reigns, hot dog, surfboard, couch, glass, snowboard, girl,
plane, elephants, oven, dirt bike, tail wing, area rug, bear, washer, date, bow tie, cows, fire extinguisher, bamboo,
wallet, tail feathers, truck, beach chair, boat, tablet, ceiling, chandelier, sheep, glasses, ram, kite, salad, pillow,
fire hydrant, mug, tarmac, computer, swimsuit, tomato, tire, cauliflower, fireplace, snow, building, sandwich,
weather vane, bird, jacket, chair, water, cats, soccer ball, horses, drapes, barn, engine, cake, head, head band,
skier, town, bath tub, bowl, stove, tongue, coffee table, floor, uniform, ottoman, broccoli, olive, mound, pitcher,
food, paintings, traffic light, parking meter, bananas, mountain, cage, hedge, motorcycles, wet suit, radish,
teddy bears, monitors, suitcase, drawers, grass, apple, lamp, goggles, boy, armchair, ramp, burner, lamb, cup,
tank top, boats, hat, soup, fence, necklace, visor, coffee, bottle, stool, shoe, surfer, stop, backpack, shin guard,
wii remote, wall, pizza slice, home plate, van, packet, earrings, wristband, tracks, mitt, dome, snowboarder, faucet,
toiletries, ski boots, room, fork, snow suit, banana slice, bench, tie, burners, stuffed animals, zoo, train platform,
cupcake, curtain, ear, tissue box, bread, scissors, vase, herd, smoke, skylight, cub, tail, cutting board, wave,
hedges, windshield, apples, mirror, license plate, tree, wheel, ski pole, clock tower, freezer, luggage, skateboarder,
mousepad, road, bat, toilet tank, vanity, neck, cliff, tub, sprinkles, dresser, street, wing, suit, veggie, palm trees,
urinals, door, propeller, keys, skate park, platform, pot, towel, computer monitor, flip flop, eggs, shed, moped, sand,
face, scissor, carts, squash, pillows, family, glove, rug, watch, grafitti, dogs, scoreboard, basket, poster, duck,
horns, bears, jeep, painting, lighthouse, remote control, toaster, vegetables, surfboards, ducks, lane, carrots,
market, paper towels, island, blueberries, smile, balloons, stroller, napkin, towels, papers, person, train tracks,
child, headband, pool, plant, harbor, counter, hand, house, donut, knot, soccer player, seagull, bottles, buses, coat,
trees, geese, bun, toilet bowl, trunk, station, bikini, goatee, lounge chair, breakfast, nose, moon, river, racer,
picture, shaker, sidewalk, shutters, stove top, church, lampshade, map, shop, platter, airport, hoodie, oranges, woods,
enclosure, skatepark, vases, city, park, mailbox, balloon, billboard, pasture, portrait, forehead, ship, cookie,
seaweed, sofa, slats, tomato slice, tractor, bull, suitcases, graffiti, policeman, remotes, pens, window sill,
suspenders, easel, tray, straw, collar, shower, bag, scooter, tails, toilet lid, panda, comforter, outlet, stems,
valley, flag, jockey, gravel, mouth, window, bridge, corn, mountains, beer, pitcher's mound, palm tree, crowd, skis,
phone, banana bunch, tennis shoe, ground, carpet, eye, urn, beak, giraffe head, steeple, mattress, baseball player,
wine, water bottle, kitten, archway, candle, croissant, tennis ball, dress, column, utensils, cell phone,
computer mouse, cap, lawn, airplanes, carriage, snout, cabinets, lemons, grill, umbrellas, meat, wagon, ipod,
bookshelf, cart, roof, hay, ski pants, seat, mane, bikes, drawer, game, clock face, boys, rider, fire escape, slope,
iphone, pumpkin, pan, chopsticks, hill, uniforms, cleat, costume, cabin, police officer, ears, egg, trash can, horn,
arrow, toothbrush, carrot, banana, planes, garden, forest, brocolli, aircraft, front window, dashboard, statue, saucer,
people, silverware, fruit, drain, jet, speaker, eyes, railway, lid, soap, rocks, office chair, door knob, banana peel,
baseball game, asparagus, spoon, cabinet door, pineapple, traffic cone, nightstand, teapot, taxi, chimney, lake,
suit jacket, train engine, ball, wrist band, pickle, fruits, pad, dispenser, bridle, breast, cones, headlight, necktie,
skater, toilet paper, skyscraper, telephone, ox, roadway, sock, paddle, dishes, hills, street sign, headlights,
benches, fuselage, card, napkins, bush, rice, computer screen, spokes, flowers, bucket, rock, pole, pear, sauce, store,
juice, knobs, mustard, ski, stands, cabinet, dirt, goats, wine glass, spectators, crate, pancakes, kids, engines,
shade, feeder, cellphone, pepper, blanket, sunglasses, train car, magnet, donuts, sweater, signal, advertisement, log,
vent, whiskers, adult, arch, locomotive, tennis match, tent, motorbike, magnets, night, marina, wool, vest,
railroad tracks, stuffed bear, moustache, bib, frame, snow pants, tank, undershirt, icons, neck tie, beams,
baseball bat, safety cone, paper towel, bedspread, can, container, flower, vehicle, tomatoes, back wheel, soccer field,
nostril, suv, buildings, canopy, flame, kid, baseball, throw pillow, belt, rainbow, lemon, oven door, tag, books,
monument, men, shadow, bicycles, cars, lamp shade, pine tree, bouquet, toothpaste, potato, sinks, hook, switch,
lamp post, lapel, desert, knob, chairs, pasta, feathers, hole, meal, station wagon, kites, boots, baby, biker, gate,
signal light, headphones, goat, waves, bumper, bud, logo, curtains, american flag, yacht, box, baseball cap, fries,
controller, awning, path, front legs, life jacket, purse, outfield, pigeon, toddler, beard, thumb, water tank, board,
parade, robe, newspaper, wires, camera, pastries, deck, watermelon, clouds, deer, motorcyclist, kneepad, sneakers,
women, onions, eyebrow, gas station, vane, girls, trash, numerals, knife, tags, light, bunch, outfit, groom, infield,
frosting, forks, entertainment center, stuffed animal, yard, numeral, ladder, shoes, bracelet, teeth, guy,
display case, cushion, post, pathway, tablecloth, skiers, trouser, cloud, hands, produce, beam, ketchup, paw, dish,
raft, crosswalk, front wheel, toast, cattle, players, group, coffee pot, track, cowboy hat, petal, eyeglasses, handle,
table cloth, jets, shakers, remote, snowsuit, bushes, dessert, leg, eagle, fire truck, game controller, smartphone,
backsplash, trains, shore, signs, bell, cupboards, sweat band, sack, ankle, coin slot, bagel, masts, police, drawing,
biscuit, toy, legs, pavement, outside, wheels, driver, numbers, blazer, pen, cabbage, trucks, key, saddle, pillow case,
goose, label, boulder, pajamas, wrist, shelf, cross, coffee cup, foliage, lot, fry, air, officer, pepperoni, cheese,
lady, kickstand, counter top, veggies, baseball uniform, book shelf, bags, pickles, stand, netting, lettuce,
facial hair, lime, animals, drape, boot, railing, end table, shin guards, steps, trashcan, tusk, head light, walkway,
cockpit, tennis net, animal, boardwalk, keypad, bookcase, blueberry, trash bag, ski poles, parking lot, gas tank, beds,
fan, base, soap dispenser, banner, life vest, train front, word, cab, liquid, exhaust pipe, sneaker, light fixture,
power lines, curb, scene, buttons, roman numerals, muzzle, sticker, bacon, pizzas, paper, feet, stairs, triangle,
plants, rope, beans, brim, beverage, letters, soda, menu, finger, dvds, candles, picnic table, wine bottle, pencil,
tree trunk, nail, mantle, countertop, view, line, motor bike, audience, traffic sign, arm, pedestrian, stabilizer,
dock, doorway, bedding, end, worker, canal, crane, grate, little girl, rims, passenger car, plates, background, peel,
brake light, roman numeral, string, tines, turf, armrest, shower head, leash, stones, stoplight, handle bars, front,
scarf, band, jean, tennis, pile, doorknob, foot, houses, windows, restaurant, booth, cardboard box, fingers,
mountain range, bleachers, rail, pastry, canoe, sun, eye glasses, salt shaker, number, fish, knee pad, fur, she,
shower door, rod, branches, birds, printer, sunset, median, shutter, slice, heater, prongs, bathing suit, skiier, rack,
book, blade, apartment, manhole cover, stools, overhang, door handle, couple, picture frame, chicken, planter, seats,
hour hand, dvd player, ski slope, french fry, bowls, top, landing gear, coffee maker, melon, computers, light switch,
jar, tv stand, overalls, garage, tabletop, writing, doors, stadium, placemat, air vent, trick, sled, mast, pond,
steering wheel, baseball glove, watermark, pie, sandwhich, cpu, mushroom, power pole, dirt road, handles, speakers,
fender, telephone pole, strawberry, mask, children, crust, art, rim, branch, display, grasses, photo, receipt,
instructions, herbs, toys, handlebars, trailer, sandal, skull, hangar, pipe, office, chest, lamps, horizon, calendar,
foam, stone, bars, button, poles, heart, hose, jet engine, potatoes, rain, magazine, chain, footboard, tee shirt,
design, walls, copyright, pictures, pillar, drink, barrier, boxes, chocolate, chef, slot, sweatpants, face mask, icing,
wipers, circle, bin, kitty, electronics, wild, tiles, steam, lettering, bathroom sink, laptop computer, cherry, spire,
conductor, sheet, slab, windshield wipers, storefront, hill side, spatula, tail light, bean, wire, intersection, pier,
snow board, trunks, website, bolt, kayak, nuts, holder, turbine, stop light, olives, ball cap, burger, barrel, fans,
beanie, stem, lines, traffic signal, sweatshirt, handbag, mulch, socks, landscape, soda can, shelves, ski lift, cord,
vegetable, apron, blind, bracelets, stickers, traffic, strip, tennis shoes, swim trunks, hillside, sandals, concrete,
lips, butter knife, words, leaves, train cars, spoke, cereal, pine trees, cooler, bangs, half, sheets, figurine,
park bench, stack, second floor, motor, hand towel, wristwatch, spectator, tissues, flip flops, quilt, floret, calf,
back pack, grapes, ski tracks, skin, bow, controls, dinner, baseball players, ad, ribbon, hotel, sea, cover, tarp,
weather, notebook, mustache, stone wall, closet, statues, bank, skateboards, butter, dress shirt, knee, wood, laptops,
cuff, hubcap, wings, range, structure, balls, tunnel, globe, utensil, dumpster, cd, floors, wrapper, folder, pocket,
mother, ski goggles, posts, power line, wake, roses, train track, reflection, air conditioner, referee, barricade,
baseball mitt, mouse pad, garbage can, buckle, footprints, lights, muffin, bracket, plug, taxi cab, drinks, surfers,
arrows, control panel, ring, twigs, soil, skies, clock hand, caboose, playground, mango, stump, brick wall, screw,
minivan, leaf, fencing, ledge, clothes, grass field, plumbing, blouse, patch, scaffolding, hamburger, utility pole,
teddy, rose, skillet, cycle, cable, gloves, bark, decoration, tables, palm, wii, mountain top, shrub, hoof, celery,
beads, plaque, flooring, surf, cloth, passenger, spot, plastic, knives, case, railroad, pony, muffler, hot dogs,
stripe, scale, block, recliner, body, shades, tap, tools, cupboard, wallpaper, sculpture, surface, sedan, distance,
shrubs, skiis, lift, bottom, cleats, roll, clothing, bed frame, slacks, tail lights, doll, traffic lights, symbol,
strings, fixtures, short, paint, candle holder, guard rail, cyclist, tree branches, ripples, gear, waist, trash bin,
onion, home, side mirror, brush, sweatband, handlebar, light pole, street lamp, pads, ham, artwork, reflector, figure,
tile, mountainside, black, bricks, paper plate, stick, beef, patio, weeds, back, sausage, paws, farm, decal, harness,
monkey, fence post, door frame, stripes, clocks, ponytail, toppings, strap, carton, greens, chin, lunch, name, earring,
area, tshirt, cream, rails, cushions, lanyard, brick, hallway, cucumber, wire fence, fern, tangerine, windowsill,
pipes, package, wheelchair, chips, driveway, tattoo, side window, stairway, basin, machine, table lamp, radio,
pony tail, ocean water, inside, cargo, overpass, mat, socket, flower pot, tree line, sign post, tube, dial, splash,
male, lantern, lipstick, lip, tongs, ski suit, trail, passenger train, bandana, antelope, designs, tents, photograph,
catcher's mitt, electrical outlet, tires, boulders, mannequin, plain, layer, mushrooms, strawberries, piece, oar,
bike rack, slices, arms, fin, shadows, hood, windshield wiper, letter, dot, bus stop, railings, pebbles, mud, claws,
police car, crown, meters, name tag, entrance, staircase, shrimp, ladies, peak, vines, computer keyboard, glass door,
pears, pant, wine glasses, stall, asphalt, columns, sleeve, pack, cheek, baskets, land, day, blocks, courtyard, pedal,
panel, seeds, balcony, yellow, disc, young man, eyebrows, crumbs, spinach, emblem, object, bar, cardboard, tissue,
light post, ski jacket, seasoning, parasol, terminal, surfing, streetlight, alley, cords, image, jug, antenna, puppy,
berries, diamond, pans, fountain, foreground, syrup, bride, spray, license, peppers, passengers, cement, flags, shack,
trough, objects, arches, streamer, pots, border, baseboard, beer bottle, wrist watch, tile floor, page, pin, items,
baseline, hanger, tree branch, tusks, donkey, containers, condiments, device, envelope, parachute, mesh, hut,
butterfly, salt, restroom, twig, pilot, ivy, furniture, clay, print, sandwiches, lion, shingles, pillars, vehicles,
panes, shoreline, stream, control, lock, microphone, blades, towel rack, coaster, star, petals, text, feather, spots,
buoy
"""

ATTRIBUTE_NAMES = """
gray, multi colored, double decker, unmade, red, camouflage, blue, white, green, pink, yellow, black, ivory, throwing,
orange, spiky, plaid, purple, soccer, brake, blonde, american, flat screen, brown, wooden, performing, pulled back,
windshield, bald, chocolate, khaki, apple, blowing, parked, sticking out, fluorescent, glazed, cooking, brick, home,
palm, curly, cheese, crashing, calm, christmas, gravel, chain link, clear, cloudy, curled, striped, flying, pine,
arched, hardwood, silver, framed, one way, tall, muscular, skiing, tiled, bare, surfing, stuffed, wii, taking off,
sleeping, jumping, metal, fire, neon green, soap, park, chalk, license, powdered, up, woven, baby, polar, floppy,
toasted, coffee, potted, wet, tennis, dry, balding, carpeted, deep blue, cardboard, pointed, sandy, snow-covered,
sheer, wood, swimming, traffic, crouching, short, melted, marble, rock, open, paper, stacked, stainless, cluttered,
dirt, waving, ripe, salt, rolling, long, clock, maroon, little, triangle, large, sand, fallen, foamy, stack, sliced,
blond, plain, straw, busy, checkered, extended, stainless steel, stone, rocky, laying down, grazing, porcelain,
snowboarding, stop, leather, gold, cargo, playing tennis, winter, walking, roman, peeled, plastic, colorful, shining,
burnt, messy, tile, cloudless, glass, smiling, fruit, overcast, adult, water, round, birthday, dark, snowy, leafless,
young, wicker, skateboarding, cooked, huge, dress, wire, cracked, concrete, laying, grassy, foggy, fried, slice,
batting, mountain, halved, ski, statue, still, octagonal, side view, sitting, wavy, floral, running, moving, small,
door, wine, closed, cement, splashing, empty, eating, skating, playing, old, tan, leafy, down, electrical, manicured,
standing, blurry, choppy, driving, watching, parking, pointy, covering, for sale, reflecting, railroad, golden brown,
steep, granite, roll, train, spotted, fluffy, bending, tarmacked, furry, dirty, hanging, above, half full, bright,
chrome, toilet paper, squatting, chopped, flowing, neon, skate, rusty, male, covered, outstretched, lit, riding,
shirtless, reaching, baseball, iron, night, speckled, bright blue, horizontal, denim, cake, hazy, chipped, police, off,
dead, nike, steamed, beige, brunette, short sleeved, laptop, decorated, sharp, perched, clay, made, mesh, street,
burgundy, bent, rusted, paved, patterned, painted, flat, landing, light blue, puffy, shaggy, resting, overgrown,
bending over, circular, curved, cast, rainbow colored, lime green, ceramic, dried, styrofoam, long sleeved, wispy,
ocean, big, teal, oval, greenish, murky, tomato, letter, bricked, in air, distant, full, opened, looking, power,
holding, browned, growing, backwards, clean, racing, grilled, seasoned, barefoot, kneeling, digital, herd, sliding,
recessed, lying, serving, polka dot, cut, ornate, piled, steel, muddy, hilly, raised, hitting, evergreen, sunny, wrist,
half, blank, numbered, electric, computer, rolled, whole, lush, daytime, toilet, pointing, asphalt, public, alone,
posing, bunch, square, safety, wearing, stripes, bathroom, reflective, assorted, swinging, airborne, dark blue, grass,
burned, telephone, docked, pile, laughing, brass, rubber, frosted, hairy, overhead, glowing, soda, number, talking,
barren, shaved, shiny, rough, written, older, thin, decorative, wrinkled, peeling, golden, metallic, back, thick,
black and white, leaning
"""
OBJECTS, ATTRIBUTES = ([name.strip() for name in names.split(",")] for names in (OBJECT_NAMES, ATTRIBUTE_NAMES))
CLASS_NAMES = ["background", *OBJECTS]
BGR_MEAN = (102.9801, 115.9465, 122.7717)
CLASS_NMS = 0.3
PORT_NMS = (0.5, 0.6, 0.7)  # each is tried until enough boxes are left
OF_PRESET = cast(int, None)  # filled in as the extractor is made
PRESETS: dict[str, dict[str, float]] = {
    "uniter": {"detector_size": 600, "longest_side": 1000, "min_boxes": 10, "max_boxes": 100, "threshold": 0.2},
    "lxmert": {"detector_size": 800, "longest_side": 1333, "min_boxes": 36, "max_boxes": 36},
}

FEATURE_SIZE = 2048
STRIDE = 16
BLOCKS = {"backbone.res2": 3, "backbone.res3": 4, "backbone.res4": 23, "roi_heads.res5": 3}
NORM_EPSILON = 1e-5
PROPOSALS_BEFORE_NMS, PROPOSAL_NMS = 6000, 0.7
LARGEST_GROWTH = math.log(62.5)
POOLED_SIDE = 14
REGIONS_AT_ONCE = 16  # the last stage takes 1.6 MB for each region and tensor
REFINEMENT_SCALES = (10, 10, 5, 5)
_RPN, _PREDICTOR = "proposal_generator.rpn_head", "roi_heads.box_predictor"
_ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"


class Predictions(NamedTuple):
    class_probs: torch.Tensor  # P,1601; background last
    attribute_logits: torch.Tensor  # P,401; "no attribute" last


class FasterRcnn:
    def __init__(self, state: Mapping[str, torch.Tensor], device: str) -> None:
        """Frozen batch norms are folded into their convolutions."""
        weights = {name: value.float() for name, value in state.items() if ".norm." not in name}
        for conv in [name.removesuffix(".norm.weight") for name in state if name.endswith(".norm.weight")]:
            gain, bias, mean, variance = (
                state[f"{conv}.norm.{part}"].float() for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gain * (variance + NORM_EPSILON).rsqrt()
            weights[f"{conv}.weight"] = weights[f"{conv}.weight"] * scale[:, None, None, None]
            weights[f"{conv}.bias"] = bias - mean * scale
        self.weights = {
            name: value.to(device, memory_format=torch.channels_last if value.ndim == 4 else torch.contiguous_format)
            for name, value in weights.items()
        }

    @staticmethod
    def required_keys() -> list[str]:
        convs = ["backbone.stem.conv1", *(f"{stage}.0.shortcut" for stage in BLOCKS)]
        convs += [
            f"{stage}.{block}.conv{n}" for stage, count in BLOCKS.items() for block in range(count) for n in (1, 2, 3)
        ]
        parts = ("weight", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
        biased = [f"{_RPN}.{name}" for name in ("conv", "objectness_logits", "anchor_deltas")]
        biased += [f"{_PREDICTOR}.{name}" for name in ("cls_score", "bbox_pred", "fc_attr", "attr_score")]
        keys = [f"{conv}.{part}" for conv in convs for part in parts] + [_ANCHORS, f"{_PREDICTOR}.cls_embedding.weight"]
        return keys + [f"{layer}.{part}" for layer in biased for part in ("weight", "bias")]

    def _conv(self, name: str, inputs: torch.Tensor, stride: int = 1, dilation: int = 1) -> torch.Tensor:
        weight = self.weights[f"{name}.weight"]
        padding = dilation * (weight.shape[-1] // 2)
        return functional.conv2d(inputs, weight, self.weights[f"{name}.bias"], stride, padding, dilation)

    def _linear(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, *(self.weights[f"{_PREDICTOR}.{name}.{part}"] for part in ("weight", "bias")))

    def _stage(self, stage: str, maps: torch.Tensor, stride: int = 1, dilation: int = 1) -> torch.Tensor:
        for block in range(BLOCKS[stage]):
            name = f"{stage}.{block}"
            update = self._conv(f"{name}.conv1", maps, 1 if block else stride).relu_()  # Caffe strides here
            update = self._conv(f"{name}.conv3", self._conv(f"{name}.conv2", update, dilation=dilation).relu_())
            maps = update.add_(maps if block else self._conv(f"{name}.shortcut", maps, stride)).relu_()
        return maps

    def feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        """1,3,H,W centred BGR to 1,1024,H/16,W/16."""
        maps = self._conv("backbone.stem.conv1", pixels.contiguous(memory_format=torch.channels_last), 2).relu_()
        maps = self._stage("backbone.res2", functional.max_pool2d(maps, 3, 2, ceil_mode=True))
        return self._stage("backbone.res4", self._stage("backbone.res3", maps, 2), 2)

    def propose(self, maps: torch.Tensor, size: tuple[int, int], count: int) -> torch.Tensor:
        """Up to `count` boxes, best first, inside an input of `size` (height, width)."""
        hidden = self._conv(f"{_RPN}.conv", maps).relu_()
        logits = self._conv(f"{_RPN}.objectness_logits", hidden).permute(0, 2, 3, 1).flatten()
        deltas = self._conv(f"{_RPN}.anchor_deltas", hidden).permute(0, 2, 3, 1).reshape(-1, 4)
        cells = torch.cartesian_prod(*(torch.arange(side, device=maps.device) for side in maps.shape[2:]))
        anchors = (STRIDE * cells.flip(1).repeat(1, 2)[:, None] + self.weights[_ANCHORS]).flatten(0, 1)
        best = logits.argsort(descending=True, stable=True)[:PROPOSALS_BEFORE_NMS]
        boxes = clip_boxes_to_image(move_boxes(anchors[best], deltas[best]), size)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return boxes[has_area][nms(boxes[has_area], logits[best][has_area], PROPOSAL_NMS)[:count]]

    def region_features(self, maps: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        maps = maps.contiguous()  # once, instead of in every call of `roi_pool`
        features = []
        for part in boxes.split(REGIONS_AT_ONCE):
            pooled = roi_pool(maps, [part], POOLED_SIDE, 1 / STRIDE).contiguous(memory_format=torch.channels_last)
            features.append(self._stage("roi_heads.res5", pooled, dilation=2).mean((2, 3)))
        return torch.cat(features)

    def predict(self, features: torch.Tensor) -> Predictions:
        logits = self._linear("cls_score", features)
        classes = self.weights[f"{_PREDICTOR}.cls_embedding.weight"][logits.argmax(1)]
        hidden = self._linear("fc_attr", torch.cat([features, classes], dim=1)).relu_()
        return Predictions(logits.softmax(1), self._linear("attr_score", hidden))

    def refine(self, features: torch.Tensor, boxes: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Each box as the regression of its class would have it."""
        deltas = self._linear("bbox_pred", features).unflatten(1, (-1, 4))[torch.arange(len(boxes)), classes]
        return move_boxes(boxes, deltas / deltas.new_tensor(REFINEMENT_SCALES))


def move_boxes(boxes: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    centres, sides = box_convert(boxes, "xyxy", "cxcywh").chunk(2, dim=1)
    moved = [centres + deltas[:, :2] * sides, sides * deltas[:, 2:].clamp(max=LARGEST_GROWTH).exp()]
    return box_convert(torch.cat(moved, dim=1), "cxcywh", "xyxy")


@dataclass
class BottomUpExtractor(Extractor):
    """Settings left as None take the preset's value. docs/regions.md says how the presets differ."""

    name = "bottom-up"
    weights: str = setting("unc-nlp/frcnn-vg-finetuned", "the bottom-up detector: a Hub name or a file")
    weights_revision: str | None = setting(None, "its Hub revision; the newest by default")
    preset: str = setting("uniter", f"resizing and region selection: {' or '.join(PRESETS)}")
    detector_size: int = setting(OF_PRESET, "short side of the photo that the detector sees", least=1)
    longest_side: int = setting(OF_PRESET, "most pixels of the long side that the detector sees", least=1)
    proposals: int = setting(300, "most boxes that the detector considers", least=1)
    threshold: float = setting(OF_PRESET, "confidence that a box must exceed")
    min_boxes: int = setting(OF_PRESET, "fewest detected boxes", least=1)
    max_boxes: int = setting(OF_PRESET, "most detected boxes", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset not in PRESETS:
            raise UserError(f"There is no preset '{self.preset}'. Choose from {', '.join(PRESETS)}.")
        if self.threshold is not None and "threshold" not in PRESETS[self.preset]:
            raise UserError(f"The {self.preset} preset keeps a fixed number of boxes, and takes no threshold.")
        for name, value in PRESETS[self.preset].items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        self.pin("weights")

    @cached_property
    def network(self) -> FasterRcnn:
        path = weights_file(self.weights, self.weights_revision)
        state = read_weights(path, str(path))
        if missing := [key for key in FasterRcnn.required_keys() if key not in state]:
            raise UserError(
                f"{path} is not the bottom-up detector: it lacks {len(missing)} tensors, such as {missing[0]}."
            )
        return FasterRcnn(state, self.device)

    @property
    def class_names(self) -> list[str]:
        return CLASS_NAMES

    def load(self, detect: bool) -> None:
        _ = self.network

    def pixels(self, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        """The network's input, and the x, y, x, y factors that take the photo's boxes there."""
        scale = min(self.detector_size / min(image.size), self.longest_side / max(image.size))
        width, height = (max(int(side * scale + 0.5), STRIDE) for side in image.size)
        across, down = width / image.width, height / image.height
        if self.preset == "uniter" and min(width, height) > STRIDE:
            across = down = scale  # Caffe samples with the factor that it asked for, not with the rounded sizes' own
        bgr = pil_to_tensor(image).flip(0)[None].to(self.device, torch.float32)
        # Given factors, torch rounds the size down. Repeated last pixels leave enough to cut ours from.
        spare = pad(bgr, (0, math.ceil(2 / across), 0, math.ceil(2 / down)), "replicate")
        resized = interpolate(spare, scale_factor=(down, across), mode="bilinear")[..., :height, :width]
        return resized - resized.new_tensor(BGR_MEAN)[:, None, None], resized.new_tensor([across, down] * 2)

    def find(self, image: Image.Image) -> Regions:
        pixels, factors = self.pixels(image)
        size = (pixels.shape[2], pixels.shape[3])
        maps = self.network.feature_map(pixels)
        boxes = self.network.propose(maps, size, self.proposals)
        if not len(boxes):
            boxes = boxes.new_tensor([[0, 0, size[1], size[0]]])
        features = self.network.region_features(maps, boxes)
        predictions = self.network.predict(features)
        if self.preset == "uniter":
            scores = confidence_after_class_nms(boxes / factors, predictions.class_probs[:, :-1])
            count = max(int((scores.half() > self.threshold).sum()), self.min_boxes)  # UNITER stored them in float16
            kept = scores.argsort(descending=True, stable=True)[: min(count, self.max_boxes)]
        else:
            scores, classes = predictions.class_probs[:, :-1].max(1)
            boxes = clip_boxes_to_image(self.network.refine(features, boxes, classes), size)
            for overlap in PORT_NMS:
                if len(kept := nms(boxes, scores, overlap)[: self.max_boxes]) >= self.min_boxes:
                    break
        corners = clip_boxes_to_image(boxes[kept] / factors, (image.height, image.width))
        regions = _named(features[kept], corners, image.size, Predictions(*(part[kept] for part in predictions)))
        regions.scores = scores[kept].cpu()
        return regions

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        pixels, factors = self.pixels(image)
        features = self.network.region_features(self.network.feature_map(pixels), boxes.to(self.device) * factors)
        return _named(features, boxes, image.size, self.network.predict(features))


def _named(features: torch.Tensor, boxes: torch.Tensor, size: Size, predictions: Predictions) -> Regions:
    scores, classes = predictions.class_probs[:, :-1].cpu().max(1)
    return Regions(
        features.cpu(),
        boxes.cpu(),
        size,
        class_probs=predictions.class_probs.cpu().roll(1, dims=1),
        scores=scores,
        objects=[OBJECTS[index] for index in classes.tolist()],
        attributes=[ATTRIBUTES[index] for index in predictions.attribute_logits[:, :-1].argmax(1).tolist()],
    )


def confidence_after_class_nms(boxes: torch.Tensor, probs: torch.Tensor) -> torch.Tensor:
    """Each box's highest probability among the classes in which it survives NMS, or 0. All classes run at once."""
    inclusive = boxes + boxes.new_tensor([0, 0, 1, 1])  # Caffe counts the last pixel too
    clashes = (box_iou(inclusive, inclusive) >= CLASS_NMS).fill_diagonal_(False)
    classes = torch.arange(probs.shape[1], device=probs.device)
    suppressed = clashes.new_zeros(len(classes), len(boxes))
    for next_best in probs.argsort(dim=0, descending=True, stable=True):
        suppressed |= clashes[next_best] & ~suppressed[classes, next_best][:, None]
    return probs.masked_fill(suppressed.T, 0).amax(1)
