# Other words for a detector's classes, with any irregular plural after a slash. A class that is not here keeps its name.
synonyms:
  person: [person/people, person/people, person/people, person/persons, human, individual, someone/people, somebody/folks,
    human being]
  man: [man/men, man/men, guy, guy, dude, gentleman/gentlemen]
  woman: [woman/women, woman/women, lady]
  child: [child/children, kid]
  car: [automobile, auto]
  motorcycle: [motorbike]
  airplane: [plane, aeroplane, aircraft/aircraft]
  truck: [lorry]
  traffic light: [traffic signal, stoplight]
  fire hydrant: [hydrant]
  parking meter: [meter]
  cat: [kitty]
  dog: [doggy]
  sheep: [sheep/sheep]
  backpack: [rucksack]
  handbag: [purse]
  tie: [necktie]
  suitcase: [piece of luggage/pieces of luggage]
  skis: [skis/skis, ski, pair of skis/pairs of skis]
  sports ball: [ball, ball]
  baseball bat: [bat]
  baseball glove: [glove, mitt]
  tennis racket: [racket, racquet]
  wine glass: [wineglass]
  cup: [mug]
  knife: [knife/knives]
  broccoli: [piece of broccoli/pieces of broccoli]
  hot dog: [hotdog]
  donut: [doughnut]
  couch: [sofa]
  potted plant: [plant, houseplant]
  dining table: [table, table]
  tv: [television]
  laptop: [laptop computer, notebook computer]
  mouse: [mouse/mice, computer mouse/computer mice]
  remote: [remote control]
  cell phone: [phone, cellphone, mobile phone]
  oven: [stove]
  refrigerator: [fridge]
  scissors: [scissors/scissors, pair of scissors/pairs of scissors]
  teddy bear: [teddy, stuffed bear]
  hair drier: [hair dryer]
# Words for only some things of a class. The dual encoder tells whether a box is one of those.
narrower:
  person: [man/men, woman/women, child/children, boy, girl, baby, toddler, teenager, teen, adult, male, female, player, skier,
    snowboarder, surfer, skateboarder, skater, rider, cyclist, biker, bicyclist, motorcyclist, batter, catcher, pitcher,
    umpire, hitter, goalie, athlete, jockey, chef, cook, worker, officer, cop, policeman/policemen, soldier, student,
    passenger, pedestrian, tourist, spectator, customer, shopper, driver, friend, mom, mother, dad, father, grandma, grandpa,
    bride, groom, blonde, blond, brunette, businessman/businessmen, fellow, gal, bro, chick, infant, youngster,
    lad, son, daughter, waiter, coach, referee, ump, cowboy]
  bicycle: [bike, cycle, mountain bike]
  car: [suv, sedan, taxi, cab, van, minivan, jeep, hatchback, limo]
  motorcycle: [scooter, moped, bike, cycle, dirt bike, motor bike, motor cycle]
  airplane: [jet, airliner, jetliner, biplane, air plane]
  bus: [minibus, double decker, school bus]
  train: [locomotive, tram, trolley, streetcar]
  truck: [pickup, pickup truck, van, firetruck, fire truck, semi, trailer]
  boat: [ship, sailboat, canoe, kayak, yacht, ferry, vessel, raft]
  traffic light: [stop light, street signal]
  bird: [duck, pigeon, seagull, gull, parrot, goose/geese, swan, owl, hen, eagle, ostrich, penguin, flamingo, peacock, sparrow,
    crow, robin, hawk, heron, pelican, stork, rooster, dove, hummingbird, woodpecker, puffin, toucan, vulture, finch, duckling]
  cat: [kitten, feline, tabby, tomcat, calico]
  dog: [puppy, pup, canine, hound, poodle, terrier, pug, doggie, golden retriever, retriever, labrador, beagle, bulldog, husky,
    german shepherd, dachshund, chihuahua, corgi, collie, dalmatian, spaniel, greyhound, rottweiler, pit bull, shiba]
  horse: [pony, foal, stallion, mare]
  sheep: [lamb, ram, goat, ewe]
  cow: [bull, calf/calves, cattle/cattle, ox/oxen]
  bear: [cub, grizzly, polar bear]
  backpack: [bag, back pack, knapsack]
  umbrella: [parasol]
  handbag: [tote, bag]
  suitcase: [luggage/luggage, baggage/baggage, bag, suit case]
  frisbee: [disc, flying disc]
  snowboard: [board, snow board]
  skateboard: [board, skate board]
  surfboard: [board, surf board]
  sports ball: [tennis ball, soccer ball, football]
  bottle: [jar, water bottle, wine bottle, jug]
  wine glass: [glass/drinking glasses, goblet, drink]
  cup: [glass/drinking glasses, drink, coffee cup, teacup, coffee, beer]
  bowl: [dish, container]
  sandwich: [burger, hamburger, sub, panini]
  orange: [tangerine]
  hot dog: [sausage]
  pizza: [slice, pie]
  donut: [pastry, bagel]
  cake: [cupcake, dessert, pastry, muffin]
  chair: [seat, stool, armchair, recliner]
  couch: [loveseat, futon]
  bed: [mattress, bunk]
  dining table: [dinner table]
  toilet: [urinal, commode]
  tv: [monitor, screen, display, computer]
  laptop: [computer, macbook, lap top, screen]
  remote: [controller, wiimote]
  cell phone: [smartphone, iphone, mobile, telephone]
  sink: [basin]
  refrigerator: [freezer]
  book: [novel, magazine]
  vase: [pot, urn]
  teddy bear: [bear, stuffed animal, toy, plush, doll]
  toothbrush: [tooth brush]
# Words for several classes at once.
broader:
  animal: [bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]
  pet: [cat, dog]
  vehicle: [car, motorcycle, bus, truck]
  fruit: [banana, apple, orange]
  vegetable: [broccoli, carrot]
  veggie: [broccoli, carrot]
  food: [banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake]
  utensil: [fork, knife, spoon]
  appliance: [microwave, oven, toaster, refrigerator]
# Things with no class, model-written: COCO's captions seldom name them, and the reader would take them for no noun.
others: [
  alligator, alpaca, ant, antelope, ape, baboon, badger, beaver, bee, beetle, bison/bison, boar, buffalo/buffalo, butterfly,
  camel, caterpillar, chameleon, cheetah, chimpanzee, chipmunk, clam, cobra, coyote, crab, crocodile, deer/deer, dinosaur,
  dolphin, donkey, dragon, dragonfly, eel, elk/elk, ferret, fish/fish, fox, frog, gazelle, gecko, goldfish/goldfish, gorilla,
  grasshopper, guinea pig, hamster, hedgehog, hippo, hyena, iguana, insect, jaguar, jellyfish/jellyfish, kangaroo, koala, ladybug,
  lemur, leopard, lion, lizard, llama, lobster, lynx, meerkat, mole, monkey, moose/moose, moth, mule, octopus, orangutan, otter,
  oyster, panda, panther, pig, piglet, porcupine, python, rabbit, bunny, raccoon, rat, reindeer/reindeer, rhino, salmon/salmon,
  scorpion, sea lion, seal, seahorse, shark, shrimp/shrimp, skunk, sloth, snail, snake, spider, squid/squid, squirrel,
  starfish/starfish, tiger, toad, tortoise, trout/trout, turtle, walrus, wasp, weasel, whale, wolf/wolves, worm, yak,
  almond, apricot, artichoke, asparagus/asparagus, avocado, bacon/bacon, baguette, bean, beet, berry, biscuit, blueberry, brownie,
  burrito, cabbage, candy, cauliflower, cherry, chili, chocolate, coconut, cocktail, cookie, corn/corn, croissant, cucumber,
  curry, dumpling, egg, eggplant, fig, french fry, garlic/garlic, grape, grapefruit, ice cream, kebab, kiwi, lasagna, lemon,
  lettuce/lettuce, lime, lollipop, macaron, mango/mangoes, meatball, melon, milkshake, mushroom, noodle, olive, omelette, onion,
  pancake, papaya, pea, peach, peanut, pear, pepper, pickle, pineapple, plum, pomegranate, popcorn/popcorn, potato/potatoes,
  pretzel, pudding, pumpkin, radish, ramen/ramen, raspberry, smoothie, spaghetti/spaghetti, steak, strawberry, sushi/sushi, taco,
  tomato/tomatoes, waffle, walnut, watermelon, zucchini/zucchini,
  accordion, bagpipe, banjo, cello, clarinet, drum, flute, guitar, harmonica, harp, piano, saxophone, trombone, trumpet, tuba,
  ukulele, violin, xylophone,
  anchor, anvil, axe, barrel, battery, bolt, broom, bucket, cable, chain, chainsaw, chisel, compass, crowbar, drill, flashlight,
  funnel, hammer, hose, key, ladder, lawn mower, magnet, mop, nail, padlock, paintbrush, pliers/pliers, rake, rope, screw,
  screwdriver, shovel, spanner, tape measure, toolbox, wheelbarrow, wrench,
  ambulance, balloon, bulldozer, cable car, crane, excavator, forklift, glider, golf cart, gondola, helicopter, hot air balloon,
  jet ski, parachute, rickshaw, rocket, satellite, sled, sleigh, snowmobile, spaceship, stroller, submarine, tank, tractor,
  tricycle, unicycle, wheelchair, drone,
  ashtray, bathtub, blender, bookshelf/bookshelves, cabinet, candle, carpet, chandelier, coffee maker, cradle, crib, curtain,
  cushion, dishwasher, doorbell, dresser, fan, fireplace, fire extinguisher, frying pan, hammock, hanger, iron, kettle, ladle,
  lamp, lantern, light bulb, mirror, napkin, painting, pillow, plate, radiator, rug, saucepan, sculpture, sewing machine,
  shelf/shelves, spatula, teapot, thermostat, trash can, vacuum cleaner, wardrobe, washing machine, whisk, basket, box,
  barcode, binoculars/binoculars, calculator, calendar, card, certificate, chart, charger, coin, diagram, document, envelope,
  eraser, headphones/headphones, headset, invoice, joystick, letter, logo, map, menu, microphone, microscope, newspaper, notebook,
  passport, pen, pencil, postcard, poster, printer, projector, receipt, robot, router, ruler, screenshot, signature, speaker,
  stamp, stapler, stethoscope, syringe, tablet, telescope, thermometer, ticket, tripod, typewriter, whiteboard,
  apron, badge, belt, bikini, boot, bracelet, cape, crown, earring, eyeglasses/eyeglasses, glasses/glasses, goggles/goggles,
  hard hat, helmet, hoodie, jeans/jeans, kimono, mask, medal, mitten, mustache, necklace, raincoat, ring, sandal, scarf/scarves,
  shoe, slipper, sneaker, sock, sunglasses/sunglasses, sweater, swimsuit, tattoo, tuxedo, turban, veil, vest, wallet, watch, wig,
  wristwatch,
  arrow, chessboard, dart, dice/dice, domino/dominoes, dumbbell, firework, gift, golf club, hockey stick, lego, paddle, puppet,
  puzzle, seesaw, shield, snowman/snowmen, sword, trampoline, treadmill, trophy, tent, campfire,
  acorn, bamboo/bamboo, cactus/cacti, cave, cliff, cloud, comet, coral, daffodil, daisy, fern, feather, geyser, glacier, iceberg,
  icicle, island, leaf/leaves, lily, lotus, maple, meadow, moon, moss, nest, oak, orchid, palm tree, pebble, pine cone, planet,
  puddle, rainbow, rose, seashell, snowflake, star, sunflower, tornado/tornadoes, tulip, valley, volcano/volcanoes, waterfall,
  balcony, barn, bridge, cabin, castle, cathedral, chapel, chimney, cottage, dam, elevator, escalator, ferris wheel, fountain,
  garage, gazebo, grave, greenhouse, hut, igloo, lighthouse, mailbox, manhole, monument, mosque, pagoda, palace, pier, pothole,
  pyramid, roller coaster, skyscraper, solar panel, staircase, statue, street lamp, temple, traffic cone, tunnel, turbine,
  windmill, skeleton, skull, ghost]
# What the dual encoder chooses among.
people: [man, woman, child]
colours: [red, orange, yellow, green, blue, purple, pink, brown, black, white, gray]
scenes: [street, kitchen, living room, bedroom, bathroom, office, restaurant, shop, park, field, beach, forest,
  ski slope, stadium, tennis court, skate park, airport, station, harbor, farm, zoo, garden, parking lot, room]
# These too can be empty, of people.
places: [bench, chair, couch, bed, road, sidewalk, classroom, hallway, platform, playground, square, pool, court, train, bus, boat]
# And these of other things.
vessels: [plate, bowl, cup, bottle, wine glass, vase, suitcase, refrigerator, sink, box, basket, bucket, shelf, jar, glass, bag, nest]
# Words that are nouns by their place in a sentence, and name no thing.
abstract: [see, top, bottom, side, front, back, middle, center, centre, edge, corner, end, left, right, group, couple, pair, bunch, herd,
  flock, crowd, lot, lots, set, row, line, pile, piece, pieces, number, variety, assortment, collection, kind, kinds, type, types, picture,
  pictures, photo, photos, photograph, image, images, view, scene, shot, close, closeup, background, foreground, distance, way, day, time,
  them, him, it, one, ones, other, others, thing, things, items, area, part, half, black, white, red, blue, green, yellow, brown, pink, gray,
  grey, purple, dark, stand, walk, cut, play, can, look, rest, camera, color, colour, family]
# Words that join nouns, and those that lead to one.
joining: [of, in, on, at, with, and, or, to, from, by, for, near, next, is, are, was, were, be, being, been, has, have, had, that, while, as,
  into, onto, over, under, behind, beside, above, below, through, across, along, around, inside, outside, up, down, "off", out, there, who,
  which, very, against, between, toward, towards, atop, beneath, underneath, this, these, those, each, do, does, what, how, where, but]
leading: [a, an, the, some, his, her, their, its, two, three, four, several, many]
